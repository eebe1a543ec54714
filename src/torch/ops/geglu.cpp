// npu_geglu, which diffusers calls in the feed-forward layers of Stable Diffusion's UNet.

#include <ATen/ops/gelu.h>

#include "torch/ops/composed.h"

namespace foothill::npu::geglu {
namespace {

Results geglu(const Call& call) {
  const at::Tensor x = call.tensor("self", kFloats);
  call.rank("self", 1, 8);
  const std::int64_t dim = call.axis("dim", x.dim());
  TORCH_CHECK(x.sym_size(dim) % 2 == 0, call.op(), ": self must have an even size in dimension ",
              dim, ", but got ", x.sym_size(dim));
  const char* curve = call.mode("approximate", {0, 1}) == 1 ? "tanh" : "none";

  const c10::SymInt half = x.sym_size(dim) / 2;
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor left = wide.narrow_symint(dim, 0, half);
  const at::Tensor right = wide.narrow_symint(dim, half, half);
  const bool activate_left = call.flag("activate_left");
  const at::Tensor gate = at::gelu((activate_left ? left : right).contiguous(), curve);
  const at::Tensor product = gate.mul(activate_left ? right : left).contiguous();
  return {product.to(x.scalar_type()), gate.detach().to(x.scalar_type())};
}

const ComposedOperators kGeglu{
    {.schema = "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> "
               "(Tensor, Tensor)",
     .run = geglu,
     .autograd = true},
};

}  // namespace
}  // namespace foothill::npu::geglu
