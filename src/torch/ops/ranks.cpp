#include "torch/ops/ranks.h"

#include <numeric>

namespace foothill::npu {

Ranks::Turn::~Turn() {
  if (group && !taken) group->withdraw();
}

Ranks::Ranks(const Call& call, const char* group, const char* size) : call_(call) {
  constexpr std::int64_t kMostRanks = 768;
  if (call.has_values()) {
    const std::string& name = call[group].toStringRef();
    turn_.group = find_communicator(call.op(), name);
    TORCH_CHECK(turn_.group, call.op(), ": ", group,
                " must be what get_hccl_comm_name gives for a ", "live hccl group, but got '", name,
                "'");
  }
  if (size == nullptr) return;
  size_ = call.integer(size, 1, kMostRanks);
  TORCH_CHECK(!turn_.group || size_ == turn_.group->size(), call.op(), ": ", size,
              " must be the size of the group, ", turn_.group->size(), ", but got ", size_);
}

std::int64_t Ranks::own_rank(const char* argument) const {
  const std::int64_t rank = call_.integer(argument, 0, size_ - 1);
  TORCH_CHECK(!turn_.group || rank == turn_.group->rank(), call_.op(), ": ", argument,
              " must be the caller's rank in the group, ", turn_.group->rank(), ", but got ", rank);
  return rank;
}

void Ranks::sum(const at::Tensor& values) {
  if (!turn_.group) return;
  turn_.taken = true;
  turn_.group->sum(values);
}

at::Tensor Ranks::gathered(const at::Tensor& own) {
  c10::SymDimVector shape(own.sym_sizes());
  shape.front() *= size_;
  at::Tensor all = call_.empty(shape, own.scalar_type());
  if (turn_.group) exchange(all.tensor_split(size_), Tensors(size_, own.contiguous()));
  return all;
}

at::Tensor Ranks::swapped(const at::Tensor& parts) {
  const Integers equal(size_, turn_.group ? parts.size(0) / size_ : 0);
  return swapped(parts, equal, equal, parts.sym_size(0));
}

at::Tensor Ranks::swapped(const at::Tensor& parts, const Integers& sent, const Integers& received,
                          const c10::SymInt& rows) {
  c10::SymDimVector shape(parts.sym_sizes());
  shape.front() = rows;
  at::Tensor out = call_.empty(shape, parts.scalar_type());
  const auto cut = [](const at::Tensor& tensor, const Integers& sizes) {
    return tensor.narrow(0, 0, std::reduce(sizes.begin(), sizes.end())).split_with_sizes(sizes);
  };
  if (turn_.group) exchange(cut(out, received), cut(parts.contiguous(), sent));
  return out;
}

void Ranks::exchange(const Tensors& outputs, const Tensors& inputs) {
  turn_.taken = true;
  turn_.group->exchange(c10::str(call_.op(), " of ", dtype_name(inputs[0].scalar_type())), outputs,
                        inputs);
}

}  // namespace foothill::npu
