// Dropout's masks, and the random fills of 16-bit tensors. The CPU draws one number at a time.

#include <cmath>

#include "kernels/random/draw.h"
#include "torch/aten/direct/pointwise.h"
#include "torch/device/memory/strided_arrays.h"
#include "torch/device/runtime/generator.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::direct::draws {
namespace {

using enum Distribution::Kind;

/// For arguments that begin with `self` and end with `generator`.
DirectResults fill(const DirectCall& call, Distribution distribution) {
  const at::Tensor& self = call.tensor(0);
  const at::Tensor out = call.is_in_place() ? self : call.result(self.sizes(), self.scalar_type());
  if (!out.is_non_overlapping_and_dense()) return {};
  const RandomStream stream =
      next_stream(call.arguments.back().toOptional<at::Generator>(), call.device);
  draw(distribution, key_of(stream), array_of(out).dtype, output_data(out), out.numel(),
       kernel_context());
  return {out};
}

DirectResults bernoulli(const DirectCall& call) {
  const c10::ScalarType dtype = call.tensor(0).scalar_type();
  const double p = call[1].toDouble();
  const bool is_probability = p >= 0 && p <= 1;
  if ((!is_kernel_float(dtype) && dtype != at::kBool) || !is_probability) return {};
  return fill(call, {kBernoulli, static_cast<float>(p)});
}

DirectResults uniform(const DirectCall& call) {
  const c10::ScalarType dtype = call.tensor(0).scalar_type();
  const double from = call[1].toDouble();
  const double to = call[2].toDouble();
  if (!is_16_bit_float(dtype) || !(from <= to) || !std::isfinite(to - from) || !fits(from, dtype) ||
      !fits(to, dtype) || !fits(to - from, dtype)) {
    return {};
  }
  return fill(call, {kUniform, rounded_to(dtype, static_cast<float>(from)),
                     rounded_to(dtype, static_cast<float>(to))});
}

DirectResults normal(const DirectCall& call) {
  const double deviation = call[2].toDouble();
  if (!is_16_bit_float(call.tensor(0).scalar_type()) || !(deviation >= 0)) return {};
  return fill(call,
              {kNormal, static_cast<float>(call[1].toDouble()), static_cast<float>(deviation)});
}

// A traced bernoulli_ becomes bernoulli.p, which must draw the same. The others are composites.
const DirectKernels kKernels{
    {"bernoulli_.float bernoulli.p", bernoulli}, {"uniform_", uniform}, {"normal_", normal}};

}  // namespace
}  // namespace foothill::npu::direct::draws
