#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <array>

#include "support/quant_param.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu::transpose_batchmatmul_ops {
namespace {

constexpr const char* kOp = "npu_transpose_batchmatmul";

using Permutation = std::array<std::int64_t, 3>;
constexpr Permutation kSame{0, 1, 2};
constexpr Permutation kSwapFirst{1, 0, 2};
constexpr Permutation kSwapLast{0, 2, 1};

/// Whether `given` is `other`. It must otherwise be absent or `usual`.
bool is_other(const char* argument, at::OptionalIntArrayRef given, c10::IntArrayRef usual,
              c10::IntArrayRef other) {
  if (!given || *given == usual) return false;
  TORCH_CHECK(*given == other, kOp, ": ", argument, " should be ", usual,
              usual == other ? "" : c10::str(" or ", other), ", but got ", *given);
  return true;
}

void check_operand(const Call& check, const char* argument, const at::Tensor& tensor) {
  check.check_needed(argument, tensor);
  const c10::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK(dtype == at::kHalf || dtype == at::kFloat || dtype == at::kBFloat16, kOp, ": ",
              argument, "'s type supported for float16, float32 and bfloat16, but now is ",
              dtype_name(dtype));
  check.check_tensor(argument, tensor);
  check.check_rank(argument, tensor, 3, 3);
}

void check_limit(const char* what, const c10::SymInt& size) {
  TORCH_CHECK(size >= 1 && size <= kMaxLastDimension, kOp, ": ", what, " must be 1 to ",
              kMaxLastDimension, ", but got ", size);
}

/// Truncates toward zero, as the reference in upstream's only test of it does.
void quantize_rows(const at::Tensor& sums, const at::Tensor& scale, const at::Tensor& out) {
  const auto* words = static_cast<const std::int64_t*>(scale.const_data_ptr());
  const auto* in = sums.const_data_ptr<float>();
  auto* codes = output_data<std::int8_t>(out);
  const std::int64_t width = scale.numel();
  const std::int64_t stride = scale.stride(0);
  for (std::int64_t row = 0; row < sums.size(0); ++row, in += width, codes += width) {
    for (std::int64_t i = 0; i < width; ++i) {
      const std::int64_t word = words[i * stride];
      const float value = in[i] * quant_param_scale(word) + quant_param_offset(word);
      codes[i] =
          static_cast<std::int8_t>(std::isnan(value) ? 0 : std::clamp(value, -128.0F, 127.0F));
    }
  }
}

at::Tensor transpose_batchmatmul(const at::Tensor& input, const at::Tensor& weight,
                                 const std::optional<at::Tensor>& bias,
                                 const std::optional<at::Tensor>& maybe_scale,
                                 at::OptionalIntArrayRef perm_x1, at::OptionalIntArrayRef perm_x2,
                                 at::OptionalIntArrayRef perm_y,
                                 std::optional<std::int64_t> batch_split_factor) {
  const Call check(kOp, "input", input);
  const bool rows_first = is_other("perm_x1", perm_x1, kSame, kSwapFirst);
  const bool weight_transposed = is_other("perm_x2", perm_x2, kSame, kSwapLast);
  is_other("perm_y", perm_y, kSwapFirst, kSwapFirst);
  check_operand(check, "input", input);
  check_operand(check, "weight", weight);
  check.check_tensor("weight", weight, {input.scalar_type()});
  TORCH_CHECK(!or_undefined(bias).defined(), kOp,
              ": The bias is not supported in TransposeBatchMatMul");

  const c10::SymInt batch = input.sym_size(rows_first ? 1 : 0);
  const c10::SymInt m = input.sym_size(rows_first ? 0 : 1);
  const c10::SymInt k = input.sym_size(2);
  const c10::SymInt n = weight.sym_size(weight_transposed ? 1 : 2);
  check.check_shape("weight", weight,
                    {{batch, weight_transposed ? n : k, weight_transposed ? k : n}});
  check_limit("B", batch);
  check_limit("N", n);
  check_limit(rows_first ? "K * B, with perm_x1 [1, 0, 2]," : "K", rows_first ? k * batch : k);
  TORCH_CHECK(k % 16 == 0 && n % 16 == 0, kOp, ": K and N must be multiples of 16, but got K = ", k,
              " and N = ", n);

  const at::Tensor& scale = or_undefined(maybe_scale);
  const std::int64_t parts = batch_split_factor.value_or(1);
  TORCH_CHECK(parts >= 1 && (batch % parts == 0 || n % parts == 0), kOp,
              ": batch_split_factor must be positive and divide B = ", batch, " or N = ", n,
              ", but got ", parts);
  if (scale.defined()) {
    check.check_tensor("scale", scale, {at::kLong, at::kUInt64});
    check.check_shape("scale", scale, {{batch * n}});
    check_limit("B * N, with a scale,", batch * n);
    TORCH_CHECK(parts == 1, kOp, ": with a scale, batch_split_factor must be 1, but got ", parts);
  }

  at::Tensor out = scale.defined() ? new_output({m, 1, batch * n}, at::kChar, input)
                   : parts > 1
                       ? new_output({parts, m, batch * n / parts}, input.scalar_type(), input)
                       : new_output({m, batch, n}, input.scalar_type(), input);
  if (input.is_meta() || out.numel() == 0) return out;

  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const at::Tensor left = rows_first ? input.transpose(0, 1) : input;
  const at::Tensor right = weight_transposed ? weight.transpose(1, 2) : weight;
  if (parts > 1 && batch % parts == 0) {
    const std::int64_t each = left.size(0) / parts;
    multiply_stacks(MatrixStack(left.unflatten(0, {parts, each})),
                    MatrixStack(right.unflatten(0, {parts, each})),
                    out.unflatten(2, {each, -1}).transpose(1, 2));
    return out;
  }
  const bool in_place = parts == 1 && !scale.defined();
  const at::Tensor sums =
      in_place
          ? out
          : new_output({m, batch, n}, scale.defined() ? at::kFloat : input.scalar_type(), input);
  multiply_stacks(MatrixStack(left), MatrixStack(right), sums.transpose(0, 1));
  if (scale.defined()) quantize_rows(sums, scale, out);
  if (parts > 1) out.copy_(sums.view({sums.size(0), parts, -1}).transpose(0, 1));
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_transpose_batchmatmul"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None, "
      "Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None, "
      "int? batch_split_factor=1) -> Tensor",
      on_any_device(TORCH_FN(transpose_batchmatmul)));
}

}  // namespace foothill::npu::transpose_batchmatmul_ops
