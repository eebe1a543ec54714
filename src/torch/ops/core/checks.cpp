#include "torch/ops/core/checks.h"

#include <algorithm>
#include <sstream>
#include <string>

#include "torch/device/runtime/streams.h"

namespace foothill::npu {
namespace checks {
namespace {

/// "a", "a or b", "a, b or c".
template <class T, class Spell>
std::string alternatives(std::initializer_list<T> items, Spell spell) {
  std::ostringstream text;
  for (const T& item : items) {
    if (&item != items.begin()) text << (&item + 1 == items.end() ? " or " : ", ");
    text << spell(item);
  }
  return text.str();
}

}  // namespace
}  // namespace checks

std::string_view dtype_name(c10::ScalarType dtype) {
  static const auto names = [] {
    std::array<std::string, c10::NumScalarTypes> all;
    for (std::size_t i = 0; i < all.size(); ++i) {
      const auto type = static_cast<c10::ScalarType>(i);
      all[i] = type == c10::ScalarType::Undefined ? "None" : c10::getDtypeNames(type).first;
    }
    return all;
  }();
  return names.at(static_cast<std::size_t>(dtype));
}

Checks::Checks(const char* op, const char* argument, const at::Tensor& first)
    : op_(op), first_argument_(argument), device_(first.defined() ? first.device() : at::kCPU) {
  needed(argument, first);
  TORCH_CHECK(device_.is_privateuseone() || device_.is_meta(), op,
              ": Expected NPU tensor, please check whether the input tensor device is correct: ",
              argument, " is on ", device_);
  begin_call();
  check_order(op, first);
}

void Checks::needed(const char* argument, const at::Tensor& tensor) const {
  TORCH_CHECK(tensor.defined(), op_, ": ", argument, " must be a tensor, but got None");
}

void Checks::tensor(const char* argument, const at::Tensor& tensor,
                    std::initializer_list<c10::ScalarType> dtypes) const {
  if (!tensor.defined()) return;
  TORCH_CHECK(tensor.device() == device_, op_, ": Expected all tensors to be on the same device, ",
              "but found at least two devices, as ", first_argument_, " is on ", device_, " and ",
              argument, " is on ", tensor.device());
  TORCH_CHECK(tensor.layout() == at::kStrided, op_, ": ", argument, " must be strided, but got ",
              tensor.layout());
  TORCH_CHECK(dtypes.size() == 0 || std::ranges::count(dtypes, tensor.scalar_type()) > 0, op_, ": ",
              argument, " must be ", checks::alternatives(dtypes, dtype_name), ", but got ",
              dtype_name(tensor.scalar_type()));
  check_order(op_, tensor);
}

void Checks::rank(const char* argument, const at::Tensor& tensor, std::int64_t least,
                  std::int64_t most) const {
  TORCH_CHECK(!tensor.defined() || (tensor.dim() >= least && tensor.dim() <= most), op_, ": ",
              argument, " must have ", least, least == most ? "" : c10::str(" to ", most),
              " dimensions, but got shape ", tensor.sym_sizes());
}

void Checks::not_empty(const char* argument, const at::Tensor& tensor) const {
  TORCH_CHECK(!tensor.defined() || tensor.sym_numel() != 0, op_, ": ", argument,
              " must not be empty, but got shape ", tensor.sym_sizes());
}

void Checks::shape(const char* argument, const at::Tensor& tensor,
                   std::initializer_list<c10::SymIntArrayRef> shapes) const {
  const auto matches = [&](c10::SymIntArrayRef shape) { return shape.equals(tensor.sym_sizes()); };
  TORCH_CHECK(!tensor.defined() || std::ranges::any_of(shapes, matches), op_, ": ", argument,
              " must have shape ", checks::alternatives(shapes, std::identity{}), ", but got ",
              tensor.sym_sizes());
}

}  // namespace foothill::npu
