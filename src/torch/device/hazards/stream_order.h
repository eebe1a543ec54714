// Finds a tensor that is used on one stream while another may still be writing it.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string_view>

namespace foothill::npu {

/// Notes that the current stream writes a tensor, or fills a new storage, if that is an npu's.
void note_write(const at::Tensor& tensor);
void note_write(const c10::Storage& storage);

/// While one lives, this thread's calls report no race, and what they write is not noted.
class UncheckedOrder {
 public:
  UncheckedOrder();
  ~UncheckedOrder();
  UncheckedOrder(const UncheckedOrder&) = delete;
  UncheckedOrder& operator=(const UncheckedOrder&) = delete;
};

/// Reports a hazard if another stream wrote `tensor`, and nothing makes the current one wait.
void check_order(std::string_view op, const at::Tensor& tensor);
/// Begins a call, and checks all its tensors.
void check_order(std::string_view op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace foothill::npu
