// Autocast, with upstream's operator lists. The kernels are boxed: PyTorch's typed ones need the
// header that declares every operator, which costs more to compile than the rest of the device.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <array>
#include <span>

#include "torch/device/runtime/ivalues.h"
#include "torch/device/runtime/runtime.h"

namespace at::autocast {  // From ATen/autocast_mode.h.
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, DeviceType device_type);
}  // namespace at::autocast

namespace foothill::npu {
namespace {

// clang-format off
constexpr std::array kLowerPrecision{
    "_convolution", "_convolution.deprecated", "_scaled_dot_product_flash_attention",
    "_thnn_fused_gru_cell", "_thnn_fused_lstm_cell", "addbmm", "addmm", "addmv", "addr", "baddbmm",
    "bmm", "chain_matmul", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d",
    "conv_transpose2d.input", "conv_transpose3d.input", "convolution", "einsum", "gru_cell",
    "linalg_multi_dot", "linear", "lstm_cell", "matmul", "mm", "mv", "prelu", "rnn_relu_cell",
    "rnn_tanh_cell", "scaled_dot_product_attention"};

constexpr std::array kFloat32{
    "acos", "asin", "binary_cross_entropy_with_logits", "cdist", "cosh", "cosine_embedding_loss",
    "cosine_similarity", "dist", "erfinv", "exp", "expm1", "frobenius_norm.dim", "group_norm",
    "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss", "layer_norm", "log", "log10",
    "log1p", "log2", "logsumexp", "margin_ranking_loss", "mse_loss", "multi_margin_loss",
    "multilabel_margin_loss", "native_layer_norm", "nll_loss", "nll_loss2d", "norm.Scalar",
    "norm.ScalarOpt_dim", "nuclear_norm", "nuclear_norm.dim", "pdist", "poisson_nll_loss",
    "pow.Scalar", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "renorm", "rsqrt", "sinh",
    "smooth_l1_loss", "soft_margin_loss", "softplus", "tan", "triplet_margin_loss"};

constexpr std::array kFloat32UnlessTold{
    "cumprod", "cumsum", "linalg_matrix_norm", "linalg_matrix_norm.str_ord", "linalg_vector_norm",
    "log_softmax.int", "prod", "prod.dim_int", "softmax.int", "sum", "sum.dim_IntList"};

constexpr std::array kWidest{
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put",
    "scatter_add", "tensordot"};
// clang-format on

using Castable = std::span<c10::IValue>;

bool is_eligible(const at::Tensor& tensor) {
  return tensor.is_privateuseone() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

void cast(Castable arguments, c10::ScalarType dtype) {
  for (c10::IValue& value : arguments) {
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(dtype, tensor, kNpu);
    });
  }
}

void to_lower_precision(Castable arguments) {
  cast(arguments, at::autocast::get_autocast_dtype(kNpu));
}

void to_float32(Castable arguments) { cast(arguments, at::kFloat); }

/// These operators all end in an optional `dtype`.
void default_to_float32(Castable arguments) {
  if (is_eligible(arguments.front().toTensor()) && arguments.back().isNone()) {
    arguments.back() = at::kFloat;
  }
}

void to_widest(Castable arguments) {
  c10::ScalarType widest = at::autocast::get_autocast_dtype(kNpu);
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_eligible(tensor)) widest = c10::promoteTypes(widest, tensor.scalar_type());
    });
  }
  cast(arguments, widest);
}

void refuse_binary_cross_entropy(Castable /*arguments*/) {
  TORCH_CHECK(false,
              "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
              "autocast. Pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss");
}

template <void (*kPolicy)(Castable)>
void autocast_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(c10::DispatchKey::AutocastPrivateUse1);
  kPolicy(Castable(*stack).last(op.schema().arguments().size()));
  op.callBoxed(stack);
}

template <void (*kPolicy)(Castable)>
void apply_to(torch::Library& library, std::span<const char* const> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast_kernel<kPolicy>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  apply_to<to_lower_precision>(m, kLowerPrecision);
  apply_to<to_float32>(m, kFloat32);
  apply_to<default_to_float32>(m, kFloat32UnlessTold);
  apply_to<to_widest>(m, kWidest);
  apply_to<refuse_binary_cross_entropy>(m, std::array{"binary_cross_entropy"});
}

}  // namespace foothill::npu
