#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <initializer_list>
#include <optional>

namespace foothill::npu {

/// The chip's matmuls take no longer a last dimension.
inline constexpr std::int64_t kMostLastDimension = 65535;

/// An optional argument, or an undefined tensor.
inline const at::Tensor& or_undefined(const std::optional<at::Tensor>& tensor) {
  static const at::Tensor undefined;
  return tensor ? *tensor : undefined;
}

/// A dtype as Python spells it, without "torch.".
std::string_view dtype_name(c10::ScalarType dtype);

/// Checks the arguments of one operator, with messages that name it, the argument, what was
/// expected and what came. An undefined tensor passes every check but needed(). Sizes may be
/// symbolic, so one function serves the npu and Meta.
class Checks {
 public:
  /// `first` must be on an npu, or be a meta tensor.
  Checks(const char* op, const char* argument, const at::Tensor& first);

  const char* op() const { return op_; }

  /// It is not None, which PyTorch lets through as an undefined tensor.
  void needed(const char* argument, const at::Tensor& tensor) const;
  /// It is on the first argument's device and, if `dtypes` lists any, has one of them.
  void tensor(const char* argument, const at::Tensor& tensor,
              std::initializer_list<c10::ScalarType> dtypes = {}) const;
  void rank(const char* argument, const at::Tensor& tensor, std::int64_t least,
            std::int64_t most) const;
  void not_empty(const char* argument, const at::Tensor& tensor) const;
  /// It has one of the shapes.
  void shape(const char* argument, const at::Tensor& tensor,
             std::initializer_list<c10::SymIntArrayRef> shapes) const;

 private:
  const char* op_;
  const char* first_argument_;
  c10::Device device_;
};

}  // namespace foothill::npu
