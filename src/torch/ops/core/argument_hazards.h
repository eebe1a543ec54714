// Arguments that a chip ignores, races on or only documents as refused, and results that it leaves
// unwritten.

#pragma once

#include "torch/ops/core/call.h"

namespace foothill::npu {

/// Whether hazards are wanted, for those that take work to find.
bool finds_hazards();

/// Reports a hazard of the kind "argument", if the call has values: a graph makes the call again
/// with them. Under FOOTHILL_CHECKS=strict it throws, so it comes before any write.
void report_argument(const Call& call, std::string reason, std::string_view remedy);
/// The same with or without values, for an operator that a graph does not keep.
void report_argument(std::string_view op, std::string reason, std::string_view remedy);

/// Reports that the chip ignores the argument `name`, if that is given. `when` ends the sentence.
void report_ignored(const Call& call, const char* name, std::string_view when);

/// Throws if the elements of `tensor`, which is written, share memory.
void check_writable(std::string_view op, std::string_view name, const Tensor& tensor);
/// Whether two tensors surely share memory. Views with gaps count as apart.
bool overlap(const Tensor& a, const Tensor& b);
/// Calls check_writable() on each written argument, and reports those that overlap another
/// argument.
void check_written(const char* op, const c10::FunctionSchema& schema,
                   c10::ArrayRef<c10::IValue> arguments);

/// Fills a result, or a part of one, that a chip leaves uninitialised: floats with NaN, signed
/// integers with their lowest value, and bytes with 255. Returns it.
Tensor mark_unwritten(const Tensor& result);

}  // namespace foothill::npu
