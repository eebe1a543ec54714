// scaled_dot_product_attention asks a hook which kernel suits its device, and without one takes
// the unfused path. With the CPU's hook it calls the CPU's flash kernel, through the fallback.

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

namespace at::native {

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &_fused_sdp_choice_cpp)

}  // namespace at::native
