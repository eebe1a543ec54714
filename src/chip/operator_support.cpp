// Sources: Ascend/pytorch 9e73e708a and Ascend/op-plugin 517f2e7d, for PyTorch 2.13.
//
// An operator has no kernel if neither op_plugin_functions.yaml nor npu_native_functions.yaml
// registers it, and PyTorch cannot make it of others.
//
// It lacks a dtype if docs/zh/api/native_api lists dtypes for it, no list for any of its spellings
// has that one, and no test that upstream runs uses it. The tests are op-plugin's test_base_ops,
// and PyTorch's OpInfo tests less those in unsupported_ops_info_base.yaml and
// .pytorch-disabled-tests.json. Other dtypes than those of Lack are left out, since there the
// tests contradict the lists throughout.

#include "chip/operator_support.h"

#include <array>
#include <ranges>
#include <string>
#include <unordered_map>

namespace foothill {
namespace {

constexpr int kComplex = kComplex64 | kComplex128;
constexpr int kIntegers = kCommonIntegers | kOtherIntegers;

enum Chips : std::uint8_t { kAll, kOnly950 };

struct Row {
  Chips chips;
  int lacks;
  /// A name stands for every overload and the in-place form, unless it has a dot.
  std::string_view operators;
};

constexpr std::array kRows{
    Row{kAll, kNoKernel,
        "_batch_norm_with_update _cholesky_solve_helper _dirichlet_grad _embedding_bag_backward "
        "_embedding_bag_dense_backward _fake_quantize_learnable_per_channel_affine "
        "_fake_quantize_learnable_per_channel_affine_backward "
        "_fake_quantize_learnable_per_tensor_affine "
        "_fake_quantize_learnable_per_tensor_affine_backward "
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_adagrad _fused_adam "
        "_fused_adamw_.tensor_lr _fused_moving_avg_obs_fq_helper _histogramdd_bin_edges "
        "_histogramdd_from_bin_cts _histogramdd_from_bin_tensors _int_mm _linalg_det _linalg_eigh "
        "_linalg_eigvals _linalg_slogdet _linalg_solve_ex _logcumsumexp _masked_softmax_backward "
        "_pdist_backward _sample_dirichlet _segment_reduce_backward _standard_gamma "
        "_standard_gamma_grad _transformer_encoder_layer_fwd _upsample_lanczos2d_aa "
        "_upsample_lanczos2d_aa_backward _weight_int8pack_mm batch_norm_backward "
        "batch_norm_update_stats binomial cauchy cholesky cholesky_inverse conj_physical.out "
        "copysign digamma fake_quantize_per_channel_affine_cachemask "
        "fake_quantize_per_tensor_affine_cachemask fmax fmin fractional_max_pool2d "
        "fractional_max_pool2d_backward fractional_max_pool3d fractional_max_pool3d_backward "
        "frexp geometric geqrf hash_tensor heaviside histogram huber_loss huber_loss_backward "
        "hypot i0 igamma igammac index_reduce lcm lgamma linalg_cholesky_ex linalg_eig "
        "linalg_eigvals linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex "
        "linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve "
        "linalg_matrix_exp log_normal lu_unpack mode multi_margin_loss multi_margin_loss_backward "
        "multilabel_margin_loss_backward mvlgamma.out nextafter nonzero_static ormqr poisson "
        "polygamma scatter.reduce scatter.reduce_out scatter.value_reduce "
        "scatter.value_reduce_out scatter_.reduce scatter_.value_reduce segment_reduce "
        "slow_conv_dilated3d slow_conv_transpose3d special_airy_ai special_bessel_j0 "
        "special_bessel_j1 special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t "
        "special_chebyshev_polynomial_u special_chebyshev_polynomial_v "
        "special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h "
        "special_hermite_polynomial_he special_i0e special_i1 special_i1e "
        "special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr "
        "special_modified_bessel_i0 special_modified_bessel_i1 special_modified_bessel_k0 "
        "special_modified_bessel_k1 special_ndtri special_scaled_modified_bessel_k0 "
        "special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t "
        "special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v "
        "special_shifted_chebyshev_polynomial_w special_spherical_bessel_j0 special_xlog1py "
        "special_zeta unique_dim_consecutive"},
    Row{kAll, kFloat64 | kComplex,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d _cdist_forward _log_softmax _prelu_kernel "
        "addbmm addmm addmv addr aminmax atan2 avg_pool2d baddbmm binary_cross_entropy bmm col2im "
        "dot erfinv frac gather gelu hardshrink hardsigmoid hardswish histc im2col index_add "
        "index_fill index_select isneginf isposinf kthvalue lerp log_sigmoid_forward logaddexp "
        "logaddexp2 masked_fill max_pool2d_with_indices max_pool3d_with_indices median mish mm "
        "mse_loss multilabel_margin_loss_forward multinomial mv nan_to_num nansum "
        "native_batch_norm native_layer_norm nll_loss2d_forward nll_loss_forward normal polar "
        "random relu repeat_interleave roll smooth_l1_loss softplus softshrink sort std take "
        "threshold tril triu trunc vdot xlogy"},
    Row{kAll, kComplex,
        "_ctc_loss _softmax _unique2 abs acos adaptive_max_pool3d add addcdiv addcmul all amax "
        "amin any argmax argmin asin atan bernoulli bucketize ceil clamp cumprod div elu equal "
        "erf erfc exp2 expm1 exponential floor floor_divide fmod ge glu grid_sampler_2d gt "
        "hardtanh isin le leaky_relu linalg_vector_norm log1p logical_not logit lt masked_scatter "
        "masked_select max max_unpool2d maximum min minimum native_group_norm nonzero norm "
        "remainder round scatter_add searchsorted sign sum tanh topk uniform"},
    Row{kAll, kFloat64, "flip index_copy linalg_cross logical_or put"},
    Row{kAll, kFloat64 | kComplex128, "convolution silu"},
    Row{kAll, kComplex64, "sinh"},
    Row{kAll, kComplex128, "cat"},
    Row{kAll, kIntegers, "addbmm addmm baddbmm bmm convolution mm mv vdot"},
    Row{kAll, kOtherIntegers, "dot"},
    Row{kOnly950, kFloat64, "linalg_vector_norm norm tanh"},
    Row{kOnly950, kComplex64, "cat"},
    Row{kOnly950, kIntegers, "nansum"},
};

}  // namespace

std::uint8_t lacks_of(std::string_view name, std::string_view overload, Generation generation) {
  static const auto rows_by_name = [] {
    std::unordered_multimap<std::string_view, const Row*> index;
    for (const Row& row : kRows) {
      for (const auto word : std::views::split(row.operators, ' ')) {
        index.emplace(std::string_view(word.begin(), word.end()), &row);
      }
    }
    return index;
  }();
  const std::string exact = std::string(name).append(".").append(overload);
  if (name.ends_with('_')) name.remove_suffix(1);
  int lacks = 0;
  for (const std::string_view key : {name, std::string_view(exact)}) {
    for (auto [found, end] = rows_by_name.equal_range(key); found != end; ++found) {
      const Row& row = *found->second;
      if (row.chips == kAll || generation == Generation::k950) lacks |= row.lacks;
    }
  }
  return static_cast<std::uint8_t>(lacks);
}

}  // namespace foothill
