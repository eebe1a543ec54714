// The steps that composed quantisers share. Meta tensors give results without values, and autograd
// cannot follow any of them.

#pragma once

#include <string_view>
#include <utility>

#include "torch/ops/core/call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu {

/// The code that the dtype argument `name` names, or int8 for None.
Code code_argument(const Call& call, const char* name, std::initializer_list<Code> allowed);

/// HiFloat8 takes "round", and the other codes of 8 bits "rint".
void check_round_mode(const Call& check, std::string_view mode, Code code);

/// Throws unless the weight `name` is in the NZ format, which a traced tensor cannot show.
void check_nz(const Call& call, const char* name);

/// Rounds floats to codes, into a contiguous tensor of the right number of bytes.
void encode_into(const at::Tensor& out, const at::Tensor& values, Code code,
                 Rounding rounding = Rounding::kNearestEven);
/// The same, into the tensor that new_codes() makes.
at::Tensor encoded(const Call& check, const at::Tensor& values, Code code,
                   Rounding rounding = Rounding::kNearestEven);

/// Gives each row the float32 scale that brings its largest magnitude to `largest`, and rounds it
/// to codes. `out` and `scales` are contiguous.
void encode_by_row_into(const at::Tensor& out, const at::Tensor& scales, const at::Tensor& values,
                        Code code = Code::kInt8, float largest = traits(Code::kInt8).largest,
                        Rounding rounding = Rounding::kNearestEven);
/// The same, into new codes and scales.
std::pair<at::Tensor, at::Tensor> encoded_by_row(const Call& check, const at::Tensor& values,
                                                 Code code = Code::kInt8,
                                                 float largest = traits(Code::kInt8).largest,
                                                 Rounding rounding = Rounding::kNearestEven);

/// The float32 scales in a tensor of 64-bit words.
at::Tensor scales_in_words(const at::Tensor& words);

}  // namespace foothill::npu
