// MindIE-SD's layer norms: the adaptive one of diffusion transformers, and the plain one.

#include "kernels/reduction/standardize.h"
#include "support/parallel.h"
#include "torch/ops/core/floats.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/norm/operands.h"

namespace foothill::npu::norms::adaln_ops {
namespace {

/// Turns a scale and a shift into the weight and the bias that have the effect of all four.
void modulate(const std::vector<float>& weight, const std::vector<float>& bias, float* scale,
              float* shift) {
  const KernelTable& table = kernel_table(current_isa());
  const std::int64_t count = std::ssize(weight);
  const float one = 1;
  std::vector<float> moved(count);
  table.quantize.rescale(scale, count, {&one, true}, {bias.data()}, moved.data());
  table.quantize.rescale(shift, count, {moved.data()}, {}, shift);
  table.quantize.rescale(scale, count, {&one, true}, {weight.data()}, scale);
}

/// The result, the means and the reciprocal deviations, computed in float32. A `scale` and a
/// `shift` have a row for each sequence, and modulate its result.
Results normalize(const Call& call, const char* name, c10::SymIntArrayRef shape, double epsilon,
                  const Tensor& scale = {}, const Tensor& shift = {}) {
  const Tensor x = call.tensor(name, kFloats);
  const c10::ScalarType dtype = x.scalar_type();
  const std::int64_t leading = x.dim() - std::ssize(shape);
  call.require(!shape.empty() && leading >= 0 && x.sym_sizes().slice(leading).equals(shape),
               "the shape of ", name, " must end in ", shape, ", but got ", x.sym_sizes());
  const Tensor weight = call.shaped("weight", {dtype, at::kFloat}, {shape});
  const Tensor bias = call.shaped("bias", {dtype, at::kFloat}, {shape});
  c10::SymDimVector statistics(x.sym_sizes().slice(0, leading));
  statistics.append(shape.size(), 1);
  const Tensor y = call.empty_like(x);
  const Tensor mean = call.empty(statistics, dtype), rstd = call.empty_like(mean);
  if (!call.has_values()) return {y, mean, rstd};
  if (x.numel() == 0) return {y, mean.zero_(), rstd.fill_(NAN)};

  const Tensor dense = x.contiguous();
  const Matrix rows = rows_of(dense, x.numel() / mean.numel());
  const MutableMatrix out = mutable_rows_of(y, rows.columns);
  std::vector<float> weights = floats_of(weight), biases = floats_of(bias);
  weights.resize(rows.columns, 1);
  biases.resize(rows.columns, 0);
  // Modulation makes a weight and a bias for each sequence.
  std::vector<float> gammas = floats_of(scale), betas = floats_of(shift);
  for (std::size_t first = 0; first < gammas.size(); first += weights.size()) {
    modulate(weights, biases, &gammas[first], &betas[first]);
  }
  const std::int64_t sequences = scale.defined() ? scale.numel() / rows.columns : 1;
  const std::int64_t tokens = rows.rows / sequences;
  std::vector<float> means(rows.rows), rstds(rows.rows);
  const auto job = [&](std::int64_t sequence, const Context& context) {
    const std::int64_t row = sequence * tokens, first = sequence * rows.columns;
    layer_norm(rows.block(row, 0, tokens, rows.columns),
               {&(scale.defined() ? gammas : weights)[first],
                &(scale.defined() ? betas : biases)[first], &means[row], &rstds[row]},
               epsilon, out.at(row, 0), context);
  };
  for_each_job(kernel_context(), sequences, static_cast<double>(tokens * rows.columns), job);
  write_floats(means, mean);
  write_floats(rstds, rstd);
  return {y, mean, rstd};
}

Results layernorm(const Call& call) {
  call.mode("impl_mode", {0, 1, 2});
  const Integers shape = call.integers("normalized_shape");
  return normalize(call, "input", c10::SymDimVector(shape.begin(), shape.end()), call.real("eps"));
}

Results adaln_v2(const Call& call) {
  const Tensor x = call.tensor("x", kFloats, 2, kMaxRank);
  // One row for each sequence, with or without its axis of tokens.
  const c10::SymInt width = x.sym_size(-1);
  const c10::SymDimVector row = replace_last(x, 2, {1, width}), flat = replace_last(x, 2, {width});
  const Tensor scale = call.shaped("scale", {x.scalar_type()}, {flat, row});
  const Tensor shift = call.shaped("shift", {x.scalar_type()}, {flat, row});
  const double epsilon = call.given("epsilon") ? call.real("epsilon") : 1e-5;
  return normalize(call, "x", {width}, epsilon, scale, shift);
}

Results adaln(const Call& call) { return {adaln_v2(call).front()}; }

const std::string kArguments =
    "(Tensor x, Tensor scale, Tensor shift, Tensor? weight=None, Tensor? bias=None, "
    "float? epsilon=1e-5) -> ";

const Operators kOperators{
    {.schema = "mindiesd::adaln" + kArguments + "Tensor",
     .run = adaln,
     .tuned = true,
     .name = "mindiesd.adaln"},
    {.schema = "mindiesd::adaln_v2" + kArguments + "(Tensor, Tensor, Tensor)",
     .run = adaln_v2,
     .tuned = true,
     .name = "mindiesd.adaln_v2"},
    {.schema = "mindiesd::layernorm(Tensor input, int[] normalized_shape, Tensor? weight=None, "
               "Tensor? bias=None, float eps=1e-05, int impl_mode=0) -> (Tensor, Tensor, Tensor)",
     .run = layernorm,
     .tuned = true,
     .name = "mindiesd.layernorm",
     .notes = "Every `impl_mode` gives the precise result."},
};

}  // namespace
}  // namespace foothill::npu::norms::adaln_ops
