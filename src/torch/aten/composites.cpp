// Operators that PyTorch makes of others, and a chip runs whole.

#include <ATen/ops/inverse_native.h>
#include <ATen/ops/linalg_cholesky_native.h>
#include <ATen/ops/linalg_cholesky_ops.h>
#include <ATen/ops/mv_native.h>
#include <ATen/ops/repeat_interleave_native.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <optional>
#include <utility>

#include "torch/device/hazards/hazards.h"
#include "torch/device/hazards/operator_checks.h"

namespace foothill::npu::aten_composites {
namespace {

/// PyTorch's gradient adds each copy's share in half precision. The chip's sums them in float32.
at::Tensor repeat_interleave_through_float32(const at::Tensor& self, const at::Tensor& repeats,
                                             std::optional<std::int64_t> dim,
                                             std::optional<c10::SymInt> size) {
  const c10::ScalarType dtype = self.scalar_type();
  const bool widens =
      c10::isReducedFloatingType(dtype) && self.requires_grad() && c10::GradMode::is_enabled();
  const at::Tensor out = at::native::repeat_interleave_symint(widens ? self.to(at::kFloat) : self,
                                                              repeats, dim, std::move(size));
  return widens ? out.to(dtype) : out;
}

/// The kernel of an operator that PyTorch makes of others, whose verdicts would not be the chip's.
template <class Op, class Signature = typename Op::schema>
struct Whole;

template <class Op, class... Rest>
struct Whole<Op, at::Tensor(const at::Tensor&, Rest...)> {
  template <at::Tensor (*kParts)(const at::Tensor&, Rest...)>
  static at::Tensor call(const at::Tensor& self, Rest... rest) {
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    check_dtype(op, self.scalar_type());
    const CompositeScope parts(Op::name);
    return kParts(self, std::forward<Rest>(rest)...).contiguous();
  }
};

template <class Op, typename Op::schema* kParts>
void check_whole(torch::Library& m) {
  const c10::OperatorName name(Op::name, Op::overload_name);
  m.impl(c10::toString(name).c_str(), &Whole<Op>::template call<kParts>);
}

/// Autograd follows the parts of these, so the check must also come before it.
void check_implicit_composites(torch::Library& m) {
  check_whole<at::_ops::inverse, at::native::inverse>(m);
  check_whole<at::_ops::linalg_cholesky, at::native::linalg_cholesky>(m);
  check_whole<at::_ops::repeat_interleave_self_int, at::native::repeat_interleave_symint>(m);
  check_whole<at::_ops::repeat_interleave_self_Tensor, repeat_interleave_through_float32>(m);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { check_implicit_composites(m); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  check_implicit_composites(m);
  check_whole<at::_ops::mv, at::native::mv>(m);
}

}  // namespace foothill::npu::aten_composites
