// Arguments that a chip ignores, races on or only documents as refused, and results that it leaves
// unwritten.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <string>
#include <string_view>

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Whether hazards are wanted, for those that take work to find.
bool finds_hazards();

/// Reports a hazard of the kind "argument". Under FOOTHILL_CHECKS=strict it throws, so it comes
/// before any write.
void report_argument(std::string_view op, std::string reason, std::string_view remedy);

/// Reports that the chip ignores the argument `name`. `when` ends the sentence.
void report_ignored(std::string_view op, std::string_view name, std::string_view when);
/// The same, if the argument is given and the call has values.
void report_ignored(const Call& call, const char* name, std::string_view when);

/// Throws if the elements of `tensor`, which is written, share memory.
void check_writable(std::string_view op, std::string_view name, const at::Tensor& tensor);
/// Whether two tensors surely share memory. Views with gaps count as apart.
bool overlap(const at::Tensor& a, const at::Tensor& b);
/// Calls check_writable() on each written argument, and reports those that overlap another
/// argument.
void check_written(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

/// Fills a result, or a part of one, that a chip leaves uninitialised: floats with NaN, signed
/// integers with their lowest value, and bytes with 255. Returns it.
at::Tensor mark_unwritten(const at::Tensor& result);

}  // namespace foothill::npu
