#include "torch/distributed/collectives.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>
#include <utility>

namespace foothill::npu {
namespace {

using c10d::ReduceOp;
using Channel = Transport::Channel;

std::int64_t size_in_bytes(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<std::int64_t>(tensor.nbytes()) : 0;
}

at::Tensor bytes_of(const at::Tensor& contiguous) {
  return contiguous.as_strided({contiguous.numel()}, {1}).view(at::kByte);
}

/// Contiguous memory for what is to end up in `tensor`: its own, if it can be.
at::Tensor landing_for(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : at::empty(tensor.sizes(), tensor.options());
}

void store(const at::Tensor& target, const at::Tensor& values) {
  if (!target.is_same(values)) target.copy_(values.view(target.sizes()));
}

std::string describe(std::string_view call, const at::Tensor& tensor, Reduction reduction) {
  constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                              "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  return c10::str(call, " (", kNames.at(reduction.op), " of ", tensor.scalar_type(), ")");
}

}  // namespace

Collectives::Collectives(std::shared_ptr<Transport> transport, Transport::Timeout timeout)
    : transport_(std::move(transport)), timeout_(timeout) {}

void Collectives::barrier() const { agree("barrier", at::Tensor()); }

void Collectives::broadcast(const at::Tensor& tensor, int root) const {
  agree(c10::str("broadcast from rank ", root), tensor);
  if (tensor.numel() == 0) return;
  const at::Tensor values = tensor.contiguous();
  transport_->broadcast(bytes_of(values), root, timeout_);
  store(tensor, values);
}

void Collectives::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  agree(describe("all_reduce", tensor, reduction), tensor);
  store(tensor, reduced(tensor.contiguous(), reduction));
}

void Collectives::reduce(const at::Tensor& tensor, Reduction reduction, int root) const {
  agree(describe(c10::str("reduce to rank ", root), tensor, reduction), tensor);
  const at::Tensor result = reduced(tensor.clone(at::MemoryFormat::Contiguous), reduction);
  if (transport_->rank() == root) store(tensor, result);
}

void Collectives::reduce_scatter(const at::Tensor& output, const Tensors& inputs,
                                 Reduction reduction) const {
  agree(describe("reduce_scatter", output, reduction), Tensors(inputs.size(), output), inputs);
  Tensors flat;
  std::int64_t start = 0;
  for (const at::Tensor& input : inputs) {
    if (std::ssize(flat) < transport_->rank()) start += input.numel();
    flat.push_back(input.reshape(-1));
  }
  store(output, reduced(at::cat(flat), reduction).narrow(0, start, output.numel()));
}

void Collectives::exchange(const std::string& call, const Tensors& outputs,
                           const Tensors& inputs) const {
  agree(call, outputs, inputs);
  transfer(outputs, inputs);
}

std::function<void()> Collectives::start_send(const at::Tensor& tensor, int to) const {
  auto wait = transport_->start_send(bytes_of(tensor.contiguous()), to, Channel::kPointToPoint);
  return [wait = std::move(wait), timeout = timeout_] { wait(timeout); };
}

std::function<void()> Collectives::start_receive(const at::Tensor& tensor, int from) const {
  const at::Tensor landing = landing_for(tensor);
  auto wait = transport_->start_receive(bytes_of(landing), from, Channel::kPointToPoint);
  return [wait = std::move(wait), timeout = timeout_, tensor, landing] {
    wait(timeout);
    store(tensor, landing);
  };
}

void Collectives::agree(const std::string& call, const at::Tensor& everywhere) const {
  const Tensors same(transport_->size(), everywhere);
  agree(call, same, same);
}

void Collectives::agree(const std::string& call, const Tensors& received,
                        const Tensors& sent) const {
  // A row for each rank: the bytes it sends to each rank, those it expects, and the call's name.
  constexpr int kNameWords = 8;
  const int ranks = transport_->size();
  const at::Tensor table = at::zeros({ranks, 2 * ranks + kNameWords}, at::kLong);
  const auto sends = [&](int rank) { return table.data_ptr<int64_t>() + rank * table.size(1); };
  const auto expects = [&](int rank) { return sends(rank) + ranks; };
  const auto name = [&](int rank) { return reinterpret_cast<char*>(expects(rank) + ranks); };

  const int self = transport_->rank();
  std::ranges::transform(sent, sends(self), size_in_bytes);
  std::ranges::transform(received, expects(self), size_in_bytes);
  call.copy(name(self), kNameWords * sizeof(std::int64_t) - 1);
  const Tensors rows = table.unbind();
  transfer(rows, Tensors(ranks, rows[self]));

  for (int rank = 1; rank < ranks; ++rank) {
    TORCH_CHECK(std::strcmp(name(0), name(rank)) == 0, "rank 0 called ", name(0), ", but rank ",
                rank, " called ", name(rank));
  }
  for (int from = 0; from < ranks; ++from) {
    for (int to = 0; to < ranks; ++to) {
      TORCH_CHECK(sends(from)[to] == expects(to)[from], "rank ", from, " sends ", sends(from)[to],
                  " bytes to rank ", to, ", which expects ", expects(to)[from]);
    }
  }
}

void Collectives::transfer(const Tensors& outputs, const Tensors& inputs) const {
  const int self = transport_->rank();
  Tensors landings(outputs.size());
  std::vector<Transport::Wait> waits;
  for (int peer = 0; peer < transport_->size(); ++peer) {
    if (size_in_bytes(outputs[peer]) > 0) landings[peer] = landing_for(outputs[peer]);
    if (peer == self) continue;
    if (landings[peer].defined()) {
      waits.push_back(
          transport_->start_receive(bytes_of(landings[peer]), peer, Channel::kCollective));
    }
    if (size_in_bytes(inputs[peer]) > 0) {
      waits.push_back(
          transport_->start_send(bytes_of(inputs[peer].contiguous()), peer, Channel::kCollective));
    }
  }
  if (const at::Tensor& own = landings[self]; own.defined()) {
    // An all-gather in place passes the same memory twice.
    std::memmove(own.data_ptr(), inputs[self].contiguous().const_data_ptr(), own.nbytes());
  }
  for (const Transport::Wait& wait : waits) wait(timeout_);
  for (std::size_t peer = 0; peer < outputs.size(); ++peer) {
    if (landings[peer].defined()) store(outputs[peer], landings[peer]);
  }
}

at::Tensor Collectives::reduced(at::Tensor values, Reduction reduction) const {
  if (values.numel() == 0) return values;
  // Gloo has no int16. Widened, bool and uint8 are summed as upstream sums them.
  const at::ScalarType dtype = values.scalar_type();
  if (dtype == at::kBool || dtype == at::kByte || dtype == at::kShort) values = values.to(at::kInt);
  const bool average = reduction.op == ReduceOp::AVG;
  const bool scaled = reduction.op == ReduceOp::PREMUL_SUM;
  if (scaled) values.mul_(reduction.factor);
  transport_->all_reduce(values, average || scaled ? ReduceOp::SUM : reduction.op, timeout_);
  if (average) {
    const auto rounding = values.is_floating_point() ? std::optional<std::string_view>() : "trunc";
    values.div_(transport_->size(), rounding);
  }
  return values;
}

}  // namespace foothill::npu
