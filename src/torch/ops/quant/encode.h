// The steps that quantisers share. Autograd cannot follow any of them.

#pragma once

#include "kernels/quantize/quantize.h"
#include "torch/ops/quant/quantized_tensor.h"
#include "torch/ops/quant/row_groups.h"

namespace foothill::npu {

/// The code that the dtype argument `name` names, or int8 for None.
Code code_argument(const Call& call, const char* name, std::initializer_list<Code> allowed);

/// The call's `round_mode` must be "round" for HiFloat8, and "rint" for the other codes of 8 bits.
void check_round_mode(const Call& call, Code code);

/// Throws unless the weight `name` is in the NZ format, which a traced tensor cannot show.
void check_nz(const Call& call, const char* name);

/// Rounds floats to codes, into a contiguous tensor of the right number of bytes. It needs values.
void encode_into(const Tensor& out, const Tensor& values, Code code,
                 Rounding rounding = Rounding::kNearestEven);
/// The same, into the tensor that new_codes() makes, and also for the Meta kernel.
Tensor encoded(const Call& call, const Tensor& values, Code code,
               Rounding rounding = Rounding::kNearestEven);

/// Gives each row the float32 scale that brings its largest magnitude to `largest`, and rounds it
/// to codes.
void quantize_rows(const Source& rows, const MutableCodes& out, float* scales, float largest,
                   Rounding rounding, const Context& context);
/// The same, for tensors with values. `out` and `scales` are contiguous.
void encode_by_row_into(const Tensor& out, const Tensor& scales, const Tensor& values,
                        Code code = Code::kInt8, float largest = traits(Code::kInt8).largest,
                        Rounding rounding = Rounding::kNearestEven);
/// The same, into new codes and scales, and also for the Meta kernel.
std::pair<Tensor, Tensor> encoded_by_row(const Call& call, const Tensor& values,
                                         Code code = Code::kInt8,
                                         float largest = traits(Code::kInt8).largest,
                                         Rounding rounding = Rounding::kNearestEven);

/// MX codes and scales, by the call's dst_type, round_mode and scale_alg. They are in mx_quant.cpp.
Results mx_quantize(const Call& call, const Tensor& x, std::int64_t axis,
                    std::int64_t block = kMxBlock);
/// The same down the rows of a matrix, anew in each of the `groups` of the call's group_index.
Results mx_quantize_groups(const Call& call, const Tensor& x, const std::vector<Band>& groups);

}  // namespace foothill::npu
