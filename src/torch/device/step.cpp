#include "torch/device/step.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/class_type.h>
#include <ATen/core/function.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "torch/device/ivalues.h"
#include "torch/device/storage.h"
#include "torch/device/twin.h"

namespace foothill::npu {
namespace {

/// Takes a result of a replay into the buffer that the same result had at capture.
void store(const c10::OperatorHandle& op, const at::Tensor& result, const View& view) {
  TORCH_CHECK(
      result.sizes() == view.geometry.sizes() && result.strides() == view.geometry.strides(),
      "NPUGraph.replay: ", op.operator_name(), " gave a result of shape ", result.sizes(),
      " and strides ", result.strides(), ", but was captured with ", view.geometry.sizes(), " and ",
      view.geometry.strides());
  Buffer& buffer = *view.buffer;
  if (!buffer.is_fixed) {
    buffer.uses_left = buffer.uses;
    if (buffer.uses > 0) buffer.storage = result.storage();
    return;
  }
  const std::string& name = op.operator_name().name;
  if (name.starts_with("aten::empty") || name.starts_with("aten::new_empty")) return;
  const auto size =
      static_cast<std::int64_t>(std::min(buffer.storage.nbytes(), result.storage().nbytes()));
  bytes_of(buffer.storage).narrow(0, 0, size).copy_(bytes_of(result.storage()).narrow(0, 0, size));
}

bool fits(const at::Tensor& geometry, const c10::Storage& storage) {
  return geometry._is_zerotensor() ||
         at::detail::computeStorageNbytes(geometry.sizes(), geometry.strides(), geometry.itemsize(),
                                          geometry.storage_offset()) <= storage.nbytes();
}

/// A collective returns its work. The wait that followed it at capture was no operator.
void wait_if_work(const c10::IValue& result) {
  if (!result.isObject()) return;
  if (auto* wait = result.toObjectRef().type()->findMethod("wait")) (*wait)({result});
}

}  // namespace

void Step::replay() const {
  torch::jit::Stack stack;
  stack.reserve(arguments.size());
  auto input = inputs.begin();
  for (const c10::IValue& argument : arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return tensor;
      Buffer& buffer = *(input++)->buffer;
      TORCH_CHECK(buffer.storage, "NPUGraph.replay: ", op.operator_name(), " reads a result of a ",
                  "task group that has been updated. Such a group must write through out=");
      TORCH_CHECK(fits(tensor, buffer.storage), "NPUGraph.replay: a storage that ",
                  op.operator_name(), " uses has shrunk since the capture");
      at::Tensor bound = twin(tensor, buffer.storage);
      if (!buffer.is_fixed && --buffer.uses_left == 0) buffer.storage = {};
      return bound;
    }));
  }
  const c10::AutoGradMode mode(grad_mode);
  op.callBoxed(stack);
  auto output = outputs.begin();
  for (const c10::IValue& result : stack) {
    wait_if_work(result);
    for_each_tensor(result, [&](const at::Tensor& tensor) {
      TORCH_CHECK(output != outputs.end(), "NPUGraph.replay: ", op.operator_name(),
                  " gave more results than at capture");
      if (const std::optional<View>& view = *output++) store(op, tensor, *view);
    });
  }
}

at::Tensor geometry_of(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == c10::kStrided && !tensor.is_nested(),
                              "NPUGraph captures only dense tensors, but got ", tensor.toString());
  return twin(tensor, make_storage({nullptr, tensor.device()}, 0, Format::kNd));
}

at::Tensor bytes_of(const c10::Storage& storage) {
  const auto key = c10::computeDispatchKey(at::kByte, c10::kStrided, storage.device());
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(at::kByte));
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<std::int64_t>(storage.nbytes())});
  return bytes;
}

}  // namespace foothill::npu
