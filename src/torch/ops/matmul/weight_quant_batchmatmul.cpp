#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include <vector>

#include "kernels/gemm/scaled_weights.h"
#include "kernels/quantize/decoding_matmul.h"
#include "support/integers.h"
#include "support/parallel.h"
#include "support/quant_param.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/matmul/matrix_stack.h"
#include "torch/ops/matmul/quant_operand.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::weight_quant_batchmatmul_ops {
namespace {

constexpr const char* kOp = "npu_weight_quant_batchmatmul";

struct WeightType {
  Code code;
  Packing packing = Packing::kNone;
};

WeightType checked_weight(const Call& check, const at::Tensor& x, const at::Tensor& weight,
                          std::optional<std::int64_t> weight_dtype) {
  check.check_tensor(
      "weight", weight,
      {at::kChar, at::kInt, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kByte, at::kFloat});
  const c10::ScalarType carrier = weight.scalar_type();
  const bool in_words = carrier == at::kInt || carrier == at::kFloat;
  constexpr std::int64_t kInt4 = 285;
  constexpr std::int64_t kE2M1 = 296;
  const std::int64_t own = !in_words             ? static_cast<std::int64_t>(carrier)
                           : carrier == at::kInt ? kInt4
                                                 : kE2M1;
  const Code code = checked_code(
      check, "weight_dtype", weight_dtype.value_or(own),
      {Code::kInt8, Code::kInt4, Code::kE4M3, Code::kE5M2, Code::kHiFloat8, Code::kE2M1});
  TORCH_CHECK(in_words ? code == element_type(own)->code : traits(code).bits == 8, kOp,
              ": a weight of ", dtype_name(carrier), " cannot hold weight_dtype ",
              element_type(code).name);
  if (!in_words) return {code};
  // A single packed column has the strides of a transposed matrix too.
  const bool along_k = is_transposed(weight) && weight.sym_size(-2) != x.sym_size(-1);
  return {code, along_k ? Packing::kSecondLastAxis : Packing::kLastAxis};
}

void check_batches(const at::Tensor& x, const at::Tensor& weight) {
  if (x.dim() == 2 || weight.dim() == 2) return;
  TORCH_CHECK(x.dim() == weight.dim(), kOp, ": x dim is not the same as weight dim: got shapes ",
              x.sym_sizes(), " and ", weight.sym_sizes());
  TORCH_CHECK(x.sym_sizes().slice(0, x.dim() - 2) == weight.sym_sizes().slice(0, x.dim() - 2), kOp,
              ": batch of x is diff from batch of weight: got shapes ", x.sym_sizes(), " and ",
              weight.sym_sizes());
}

/// Packed scales apply to the sums, in a mode that the chip offers for few shapes.
void check_packed_scale_mode(const at::Tensor& x, const at::Tensor& weight, const c10::SymInt& n,
                             bool simple) {
  TORCH_CHECK(simple && x.scalar_type() == at::kHalf && !is_transposed(x) &&
                  weight.scalar_type() == at::kChar && is_transposed(weight) &&
                  x.sym_size(-2) <= 96 && x.sym_size(-1) % 64 == 0 && n % 64 == 0,
              kOp,
              ": an int64 antiquant_scale needs a float16 x of at most 96 rows, a transposed int8 ",
              "weight, K and N in multiples of 64, no groups and no quant_scale, but got ",
              dtype_name(x.scalar_type()), x.sym_sizes(), " and ", dtype_name(weight.scalar_type()),
              weight.sym_sizes(), " with strides ", weight.sym_strides());
}

/// A tensor of any accepted shape as `groups` rows of `n`. None for an undefined tensor.
Matrix by_group(const at::Tensor& tensor, std::int64_t groups, std::int64_t n) {
  const Vector row = vector_of(tensor);
  return {row.data, row.dtype, groups, n, row && groups > 1 ? tensor.stride(0) : 0, row.stride};
}

/// The scales and offsets after the product, folded into one scale and one bias for each column.
class Finish {
 public:
  Finish(const at::Tensor& scale, const at::Tensor& offset, const at::Tensor& bias, bool bias_first,
         std::int64_t n) {
    epilogue_.bias = vector_of(bias);
    if (!scale.defined()) return;
    const bool packed = scale.scalar_type() != at::kFloat;
    const at::Tensor dense = scale.contiguous();
    const std::vector<float> offsets = floats_of(offset);
    biases_ = floats_of(bias);
    biases_.resize(n);
    scales_.resize(n);
    for (std::int64_t i = 0; i < n; ++i) {
      const std::int64_t at = dense.numel() == 1 ? 0 : i;
      const std::int64_t word = packed
                                    ? static_cast<const std::int64_t*>(dense.const_data_ptr())[at]
                                    : pack_quant_param(dense.const_data_ptr<float>()[at],
                                                       offsets.empty() ? 0 : offsets[at]);
      scales_[i] = quant_param_scale(word);
      if (bias_first) biases_[i] = biases_[i] * scales_[i] + quant_param_offset(word);
    }
    epilogue_ = {.column_scale = {scales_.data()}, .bias = {biases_.data()}};
  }

  const Epilogue& epilogue() const { return epilogue_; }

 private:
  std::vector<float> scales_;
  std::vector<float> biases_;
  Epilogue epilogue_;
};

/// `weights` has the geometry of the codes, and `scale` covers it.
ScaledCodes scaled_codes(const Matrix& weights, Code code, const Grid& scale) {
  const bool transposed = weights.column_stride != 1;
  const Matrix stored = transposed ? weights.transposed() : weights;
  return {{stored.data, code, stored.rows, stored.columns, bytes(stored.dtype, stored.row_stride)},
          transposed ? scale.transposed() : scale,
          transposed};
}

struct Scaling {
  at::Tensor scale;
  at::Tensor offset;
  std::int64_t group_size;
};

void multiply(const at::Tensor& x, const at::Tensor& weight, WeightType type,
              const Scaling& scaling, const Finish& finish, const at::Tensor& out) {
  const at::AutoDispatchBelowADInplaceOrView plain_views;
  const c10::ScalarType carrier = type.packing == Packing::kNone ? at::kChar : at::kInt;
  const MatrixStack left(x);
  const MatrixStack right(weight.scalar_type() == carrier ? weight : weight.view(carrier),
                          type.packing);
  const std::int64_t k = x.size(-1);
  const std::int64_t n = out.size(-1);
  const std::int64_t group_size = scaling.group_size == 0 ? k : scaling.group_size;
  const std::int64_t groups = ceil_div(k, group_size);
  static constexpr float kOne = 1;
  const Matrix scales = scaling.scale.defined() ? by_group(scaling.scale, groups, n)
                                                : Matrix{&kOne, DType::kFloat32, 1, n, 0, 0};
  const std::vector<float> floats =
      is_integer(type.code) ? std::vector<float>() : floats_of(scaling.scale);

  const c10::IntArrayRef batch = batch_of(out);
  const std::optional<Matrix> all_rows = right.count() == 1 ? left.as_one() : std::nullopt;
  const std::int64_t count = all_rows ? 1 : c10::multiply_integers(batch);
  const std::int64_t m = all_rows ? all_rows->rows : out.size(-2);
  const MutableMatrix whole{output_data(out), kernel_dtype(out.scalar_type()), count * m, n};
  for_each_job(
      kernel_context(), count, static_cast<double>(k * n) * static_cast<double>(m + 8) / 32,
      [&](std::int64_t position, const Context& context) {
        const Matrix rows = all_rows ? *all_rows : left.at(batch, position);
        const Matrix values = right.at(batch, position);
        const MutableMatrix target = whole.block(position * m, 0, m, n);
        if (is_integer(type.code)) {
          matmul_scaled(rows, {values, scales, by_group(scaling.offset, groups, n), group_size},
                        target, finish.epilogue(), context);
        } else {
          const Grid grid{
              floats.data(), groups > 1 ? n : 0, floats.size() > 1 ? 1 : 0, {group_size, 1}};
          decoding_matmul(rows, scaled_codes(values, type.code, grid), target, finish.epilogue(),
                          context);
        }
      });
}

at::Tensor weight_quant_batchmatmul(const at::Tensor& x, const at::Tensor& weight,
                                    const at::Tensor& scale,
                                    const std::optional<at::Tensor>& antiquant_offset,
                                    const std::optional<at::Tensor>& maybe_quant_scale,
                                    const std::optional<at::Tensor>& maybe_quant_offset,
                                    const std::optional<at::Tensor>& maybe_bias,
                                    std::int64_t group_size, std::int64_t inner_precise,
                                    std::optional<std::int64_t> weight_dtype) {
  const Call check(kOp, "x", x);
  TORCH_CHECK(weight.defined() && scale.defined(), kOp,
              ": weight and antiquant_scale must be tensors, but got None");
  check.check_tensor("x", x, {at::kHalf, at::kBFloat16});
  for (const auto& [argument, tensor] : {std::pair{"x", &x}, {"weight", &weight}}) {
    check.check_rank(argument, *tensor, 2, 6);
    check.check_not_empty(argument, *tensor);
  }
  const WeightType type = checked_weight(check, x, weight, weight_dtype);
  const c10::SymInt k = weight.sym_size(-2) * (type.packing == Packing::kSecondLastAxis ? 8 : 1);
  const c10::SymInt n = weight.sym_size(-1) * (type.packing == Packing::kLastAxis ? 8 : 1);
  TORCH_CHECK(x.sym_size(-1) == k, kOp, ": The k of x and weight should be equal. but x_k_dim is ",
              x.sym_size(-1), ", weight_k_dim is ", k);
  TORCH_CHECK(k <= kMaxLastDimension && n <= kMaxLastDimension, kOp, ": K and N must be at most ",
              kMaxLastDimension, ", but got ", k, " and ", n);
  check_batches(x, weight);
  TORCH_CHECK(group_size == 0 || (group_size >= 32 && group_size % 32 == 0 && k > group_size), kOp,
              ": antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to ",
              "weight_k_dim - 1, but got ", group_size, " with K = ", k);
  // 1 lets the chip be less precise, which Foothill need not be.
  TORCH_CHECK(inner_precise == 0 || inner_precise == 1, kOp,
              ": inner_precise only support 0 or 1. but is: ", inner_precise);

  const at::Tensor& offset = or_undefined(antiquant_offset);
  const at::Tensor& quant_scale = or_undefined(maybe_quant_scale);
  const at::Tensor& quant_offset = or_undefined(maybe_quant_offset);
  const at::Tensor& bias = or_undefined(maybe_bias);
  const bool mx = type.code == Code::kE2M1 &&
                  (scale.scalar_type() == at::kByte || scale.scalar_type() == at::kFloat8_e8m0fnu);
  const c10::ScalarType scale_dtype = mx ? scale.scalar_type() : x.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_integer(type.code) || (!offset.defined() && scale.scalar_type() == scale_dtype), kOp,
      ": for a weight of ", element_type(type.code).name,
      ", antiquant_offset and an antiquant_scale that lacks x's dtype are not implemented");
  check.check_tensor("antiquant_scale", scale, {scale_dtype, at::kLong});
  const bool packed_scale = scale.scalar_type() == at::kLong;
  if (packed_scale)
    check_packed_scale_mode(x, weight, n, group_size == 0 && !quant_scale.defined());
  if (group_size == 0) {
    check.check_shape("antiquant_scale", scale, {{n}, {1, n}, {1}, {1, 1}});
  } else {
    check.check_shape("antiquant_scale", scale, {{(k + group_size - 1) / group_size, n}});
  }
  check.check_tensor("antiquant_offset", offset, {packed_scale ? at::kInt : x.scalar_type()});
  check.check_shape("antiquant_offset", offset, {scale.sym_sizes()});
  TORCH_CHECK(quant_scale.defined() || !quant_offset.defined(), kOp,
              ": quant_offset cannot exist in isolation from quant_scale");
  check.check_tensor("quant_scale", quant_scale, {at::kFloat, at::kLong, at::kUInt64});
  check.check_shape("quant_scale", quant_scale, {{n}, {1, n}, {1}});
  check.check_tensor("quant_offset", quant_offset, {at::kFloat});
  if (quant_offset.defined())
    check.check_shape("quant_offset", quant_offset, {quant_scale.sym_sizes()});
  check.check_tensor("bias", bias, {x.scalar_type() == at::kHalf ? at::kHalf : at::kFloat});
  check.check_shape("bias", bias, {{n}, {1, n}});

  at::Tensor out = new_output(product_shape(check, x, weight, x.sym_size(-2), n),
                              quant_scale.defined() ? at::kChar : x.scalar_type(), x);
  if (x.is_meta()) return out;
  const Finish finish(packed_scale ? scale : quant_scale, quant_offset, bias, !packed_scale,
                      out.size(-1));
  const at::Tensor factors = mx ? scale.view(at::kFloat8_e8m0fnu).to(at::kFloat) : scale;
  multiply(x, weight, type, {packed_scale ? at::Tensor() : factors, offset, group_size}, finish,
           out);
  return out;
}

const Entries kEntries{
    {.name = "npu::npu_weight_quant_batchmatmul",
     .limits = "small-float weights with an offset, or with a scale that lacks x's dtype"},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  m.def(
      "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, "
      "Tensor? antiquant_offset=None, Tensor? quant_scale=None, Tensor? quant_offset=None, "
      "Tensor? bias=None, int antiquant_group_size=0, int inner_precise=0, int? weight_dtype=None) "
      "-> Tensor",
      on_any_device(TORCH_FN(weight_quant_batchmatmul)));
}

}  // namespace foothill::npu::weight_quant_batchmatmul_ops
