#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

namespace foothill::npu {

/// A storage that a graph reads or writes.
struct Buffer {
  /// The program's own if the buffer is fixed. Otherwise each replay makes a new one, and drops it
  /// after its last use, so a graph holds no memory for its intermediate values.
  c10::Storage storage;
  bool is_fixed = false;
  std::size_t uses = 0;
  std::size_t uses_left = 0;
};

/// An npu tensor as a graph remembers it.
struct View {
  std::shared_ptr<Buffer> buffer;
  at::Tensor geometry;  ///< Has the tensor's dtype, sizes, strides and offset, but no bytes.
};

/// One operator call of a graph.
struct Step {
  c10::OperatorHandle op;
  bool grad_mode;  ///< Some kernels keep a workspace for backward only if it is on.
  /// The arguments, with each npu tensor replaced by its geometry, and then those tensors in order.
  std::vector<c10::IValue> arguments;
  std::vector<View> inputs;
  /// For each tensor that the operator returns, the buffer that it created, if it did.
  std::vector<std::optional<View>> outputs;

  /// Calls the operator again, on what its buffers hold now.
  void replay() const;
};

/// The geometry of an npu tensor. Throws NotImplementedError unless it is plain and strided.
at::Tensor geometry_of(const at::Tensor& tensor);

/// All the bytes of a storage.
at::Tensor bytes_of(const c10::Storage& storage);

}  // namespace foothill::npu
