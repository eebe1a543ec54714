// The steps of SyncBatchNorm, between which the ranks exchange statistics. The CPU has none of
// them.

#include <torch/library.h>

#include <tuple>
#include <vector>

#include "torch/device/fallback/fallback.h"

namespace foothill::npu::aten_sync_batch_norm {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

bool is_given(const MaybeTensor& tensor) { return tensor && tensor->defined(); }

/// In at least float32.
Tensor wide(const Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

std::vector<std::int64_t> all_but_channels(const Tensor& input) {
  TORCH_CHECK(input.dim() >= 2, "batch norm: input must have at least 2 dimensions, but has ",
              input.dim());
  std::vector<std::int64_t> dims{0};
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) dims.push_back(dim);
  return dims;
}

/// One value for each channel of `input`, shaped to broadcast against it.
Tensor per_channel(const Tensor& values, const Tensor& input) {
  std::vector<std::int64_t> shape(all_but_channels(input).size(), 1);
  shape[0] = input.size(1);
  TORCH_CHECK(values.numel() == shape[0], "batch norm: expected a value for each of ", shape[0],
              " channels, but got ", values.sizes());
  return wide(values).reshape(shape);
}

Tensor centred(const Tensor& input, const Tensor& mean) {
  return wide(input).sub(per_channel(mean, input));
}

Tensor channel_scale(const Tensor& input, const Tensor& invstd, const MaybeTensor& weight) {
  const Tensor scale = per_channel(invstd, input);
  return is_given(weight) ? scale.mul(per_channel(*weight, input)) : scale;
}

c10::ScalarType statistics_dtype(const Tensor& input, const Tensor& mean) {
  const bool is_half = input.scalar_type() == at::kHalf && mean.scalar_type() == at::kHalf;
  return is_half ? at::kHalf : c10::promoteTypes(mean.scalar_type(), at::kFloat);
}

std::tuple<Tensor, Tensor> batch_norm_stats(const Tensor& input, double eps) {
  const auto dims = all_but_channels(input);
  const Tensor x = wide(input);
  return {x.mean(dims), x.var(dims, /*unbiased=*/false).add(eps).rsqrt()};
}

std::tuple<Tensor, Tensor> gather_stats_with_counts(const Tensor& input, const Tensor& mean,
                                                    const Tensor& invstd,
                                                    const MaybeTensor& running_mean,
                                                    const MaybeTensor& running_var, double momentum,
                                                    double eps, const Tensor& counts) {
  TORCH_CHECK(mean.dim() == 2 && invstd.sizes() == mean.sizes() && counts.numel() == mean.size(0),
              "batch_norm_gather_stats: mean and invstd must be [ranks, channels] and counts ",
              "[ranks], but got ", mean.sizes(), ", ", invstd.sizes(), " and ", counts.sizes());
  const Tensor weights = wide(counts).reshape({-1, 1});
  const Tensor total = weights.sum();
  const Tensor joint_mean = wide(mean).mul(weights).sum(0).div(total);
  const Tensor second_moments =
      wide(invstd).pow(-2).sub(eps).add(wide(mean).sub(joint_mean).square());
  const Tensor squares = second_moments.mul(weights).sum(0);
  const auto update = [&](const MaybeTensor& running, const Tensor& value) {
    if (is_given(running)) running->copy_(wide(*running).mul(1 - momentum).add(value, momentum));
  };
  update(running_mean, joint_mean);
  update(running_var, squares.div(total.sub(1)));
  const c10::ScalarType dtype = statistics_dtype(input, mean);
  return {joint_mean.to(dtype), squares.div(total).add(eps).rsqrt().to(dtype)};
}

std::tuple<Tensor, Tensor> gather_stats(const Tensor& input, const Tensor& mean,
                                        const Tensor& invstd, const MaybeTensor& running_mean,
                                        const MaybeTensor& running_var, double momentum, double eps,
                                        std::int64_t count) {
  return gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps,
                                  wide(mean).new_full({mean.size(0)}, count));
}

Tensor batch_norm_elemt(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                        const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  const Tensor result = centred(input, mean).mul_(channel_scale(input, invstd, weight));
  if (is_given(bias)) result.add_(per_channel(*bias, input));
  return result.to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(
    const Tensor& gradient, const Tensor& input, const Tensor& mean, const Tensor& invstd,
    const MaybeTensor& /*weight*/, bool input_g, bool weight_g, bool bias_g) {
  const auto dims = all_but_channels(input);
  const Tensor sum_dy = wide(gradient).sum(dims);
  const Tensor sum_dy_xmu = centred(input, mean).mul_(gradient).sum(dims);
  const auto dtype = statistics_dtype(input, mean);
  return {input_g ? sum_dy.to(dtype) : Tensor(), input_g ? sum_dy_xmu.to(dtype) : Tensor(),
          weight_g ? sum_dy_xmu.mul(invstd).to(dtype) : Tensor(),
          bias_g ? sum_dy.clone().to(dtype) : Tensor()};
}

Tensor backward_elemt(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                      const Tensor& invstd, const MaybeTensor& weight, const Tensor& sum_dy,
                      const Tensor& sum_dy_xmu, const Tensor& counts) {
  const Tensor total = wide(counts).sum();
  const Tensor slope = per_channel(sum_dy_xmu, input).mul(per_channel(invstd, input).square());
  const Tensor drift =
      centred(input, mean).mul_(slope).add_(per_channel(sum_dy, input)).div_(total);
  return wide(gradient)
      .sub(drift)
      .mul_(channel_scale(input, invstd, weight))
      .to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("batch_norm_stats", TORCH_FN(batch_norm_stats));
  m.impl("batch_norm_gather_stats", TORCH_FN(gather_stats));
  m.impl("batch_norm_gather_stats_with_counts", TORCH_FN(gather_stats_with_counts));
  m.impl("batch_norm_elemt", TORCH_FN(batch_norm_elemt));
  m.impl("batch_norm_backward_reduce", TORCH_FN(backward_reduce));
  m.impl("batch_norm_backward_elemt", TORCH_FN(backward_elemt));
  m.impl("batch_norm_elemt.out", torch::CppFunction::makeFromBoxedFunction<&run_into_out>());
}

}  // namespace foothill::npu::aten_sync_batch_norm
