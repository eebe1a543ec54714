#include "torch/ops/quant/composed_quant.h"

#include <algorithm>

#include "kernels/quantize/quantize.h"
#include "kernels/quantize/scales.h"
#include "support/quant_param.h"
#include "torch/device/memory/format.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu {

Code code_argument(const Call& call, const char* name, std::initializer_list<Code> allowed) {
  if (!call.given(name)) return Code::kInt8;
  return checked_code(call, name, call.integer(name), allowed);
}

void check_round_mode(const Call& check, std::string_view mode, Code code) {
  const bool hifloat8 = code == Code::kHiFloat8;
  check.implemented(!hifloat8 || mode != "hybrid", "round_mode 'hybrid'");
  const std::string_view rounding = hifloat8 ? "round" : "rint";
  TORCH_CHECK(mode == rounding, check.op(), ": round_mode must be '", rounding, "' for ",
              element_type(code).name, ", but got '", mode, "'");
}

void check_nz(const Call& call, const char* name) {
  call.require(!call.has_values() || is_nz(format_of(call.tensor(name))), name,
               " only supports NZ format. Cast it with npu_format_cast(", name, ", 29)");
}

void encode_into(const at::Tensor& out, const at::Tensor& values, Code code, Rounding rounding) {
  if (values.is_meta() || values.numel() == 0) return;
  const at::Tensor dense = values.contiguous();
  const Matrix rows = rows_of(dense, dense.size(-1));
  quantize({rows}, {.rounding = rounding}, {output_data(out), code, rows.rows, rows.columns},
           kernel_context());
}

at::Tensor encoded(const Call& check, const at::Tensor& values, Code code, Rounding rounding) {
  at::Tensor out = new_codes(check, values, code);
  encode_into(out, values, code, rounding);
  return out;
}

void encode_by_row_into(const at::Tensor& out, const at::Tensor& scales, const at::Tensor& values,
                        Code code, float largest, Rounding rounding) {
  if (values.is_meta() || values.numel() == 0) return;
  const at::Tensor dense = values.contiguous();
  const Matrix rows = rows_of(dense, dense.size(-1));
  const auto choose = [largest, chosen = output_data<float>(scales)](const MeasuredBlocks& blocks) {
    chosen[blocks.row] = blocks.highest[0] / largest;
    blocks.highest[0] = divisor_for(chosen[blocks.row]);
  };
  quantize_blocks({rows}, {.block = {1, rows.columns}, .choose = choose, .rounding = rounding},
                  {output_data(out), code, rows.rows, rows.columns}, kernel_context());
}

std::pair<at::Tensor, at::Tensor> encoded_by_row(const Call& check, const at::Tensor& values,
                                                 Code code, float largest, Rounding rounding) {
  at::Tensor codes = new_codes(check, values, code);
  at::Tensor scale = new_output(values.sym_sizes().slice(0, values.dim() - 1), at::kFloat, values);
  if (values.is_meta() || values.numel() == 0) return {codes, scale.zero_()};
  encode_by_row_into(codes, scale, values, code, largest, rounding);
  return {codes, scale};
}

at::Tensor scales_in_words(const at::Tensor& words) {
  at::Tensor scales = new_output(words.sym_sizes(), at::kFloat, words);
  if (words.is_meta()) return scales;
  const at::Tensor dense = words.contiguous();
  const auto* first = static_cast<const std::int64_t*>(dense.const_data_ptr());
  std::transform(first, first + dense.numel(), output_data<float>(scales), quant_param_scale);
  return scales;
}

}  // namespace foothill::npu
