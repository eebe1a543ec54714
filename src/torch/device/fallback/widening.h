#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

namespace foothill::npu {

using BoxedCall = c10::function_ref<void(torch::jit::Stack*)>;

/// The chip takes narrow dtypes in places where PyTorch's CPU kernels want wide ones. If `refusal`
/// may be about such a dtype, this repeats `call` on widened arguments and narrows what it gives.
///
/// Returns false, with the stack unchanged, if the refusal stands. An error that only the wide
/// kernel gets far enough to find is thrown in its place.
bool retry_widened(const c10::FunctionSchema& schema, const c10::Error& refusal,
                   torch::jit::Stack* stack, BoxedCall call);

/// Runs `call` with the tensors of dtype `narrow` in float32, and rounds its results to `narrow`.
void call_in_float32(const c10::FunctionSchema& schema, c10::ScalarType narrow,
                     torch::jit::Stack* stack, BoxedCall call);

/// The same for float16 and bfloat16 alike, but new results stay float32.
void call_all_in_float32(const c10::FunctionSchema& schema, torch::jit::Stack* stack,
                         BoxedCall call);

}  // namespace foothill::npu
