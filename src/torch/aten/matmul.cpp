// mm, bmm and addmm, and so linear and matmul, on our GEMM wherever it is the faster. Whatever else
// comes, bad arguments included, goes to PyTorch's CPU kernel. As on a chip, the operands of any
// product may be of different floating dtypes.

#include <ATen/ops/matmul_native.h>
#include <torch/library.h>

#include "chip/options.h"
#include "kernels/cpu.h"
#include "torch/device/fallback/fallback.h"
#include "torch/device/fallback/widening.h"
#include "torch/device/hazards/operator_checks.h"
#include "torch/device/hazards/stream_order.h"
#include "torch/device/memory/empty.h"
#include "torch/device/memory/packed_copy.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/core/tier.h"
#include "torch/ops/matmul/matrix_stack.h"

namespace foothill::npu::aten_matmul {
namespace {

bool is_cube_float(c10::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

bool is_plain_like(const at::Tensor& tensor, const at::Tensor& first) {
  return tensor.defined() && tensor.is_privateuseone() && tensor.device() == first.device() &&
         tensor.scalar_type() == first.scalar_type() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

bool ours_is_faster(const at::Tensor& left, const at::Tensor& right) {
  if (current_isa() < Isa::kAvx2) return false;
  // With a single column or two, most of a tile would be padding.
  if (right.size(-1) < 8 && left.numel() > 4096) return false;
  if (left.scalar_type() != at::kFloat) return true;
  // On Intel's cores MKL is near the peak itself, but for few rows and the cost of the call.
  constexpr std::int64_t kSmall = std::int64_t{1} << 20;
  return this_cpu().amd || is_packed_once(right) || left.size(-2) <= 4 ||
         left.numel() <= kSmall / right.size(-1);
}

bool takes(const at::Tensor& left, const at::Tensor& right, std::int64_t rank) {
  if (!is_plain_like(left, left) || !is_plain_like(right, left)) return false;
  return is_cube_float(left.scalar_type()) && left.dim() == rank && right.dim() == rank &&
         left.size(-1) == right.size(-2) && batch_of(left) == batch_of(right) && left.numel() > 0 &&
         right.numel() > 0 && ours_is_faster(left, right);
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right, const Epilogue& epilogue) {
  c10::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  at::Tensor out = empty(shape, left.scalar_type(), left.device());
  multiply_stacks(MatrixStack(left), MatrixStack(right), out, epilogue);
  note_write(out.storage());
  return out;
}

void replace_arguments(torch::jit::Stack& stack, std::size_t count, at::Tensor result) {
  torch::jit::drop(stack, count);
  stack.emplace_back(std::move(result));
}

template <std::int64_t kRank>
void mm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 2);
  const at::Tensor& left = arguments[0].toTensor();
  const at::Tensor& right = arguments[1].toTensor();
  if (!takes(left, right, kRank)) return run_on_host(op, stack);
  check_call(op, arguments);
  replace_arguments(*stack, 2, product(left, right, {}));
}

/// Takes the form that linear uses: a bias that every row shares.
void addmm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 5);
  const at::Tensor& bias = arguments[0].toTensor();
  const at::Tensor& left = arguments[1].toTensor();
  const at::Tensor& right = arguments[2].toTensor();
  const bool ours = takes(left, right, 2) && is_plain_like(bias, left) &&
                    arguments[3].toScalar().equal(1) && arguments[4].toScalar().equal(1) &&
                    (bias.dim() == 1 || (bias.dim() == 2 && bias.size(0) == 1)) &&
                    bias.size(-1) == right.size(1);
  if (!ours) return run_on_host(op, stack);
  check_call(op, arguments);
  replace_arguments(*stack, 5, product(left, right, {.bias = vector_of(bias)}));
}

/// Upstream's bmm broadcasts a batch of one.
template <auto kKernel>
void with_broadcast_batch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto operands = arguments_of(op, stack).first(2);
  const at::Tensor& left = operands[0].toTensor();
  const at::Tensor& right = operands[1].toTensor();
  if (left.dim() == 3 && right.dim() == 3 && left.size(0) != right.size(0)) {
    const std::int64_t batch = std::max(left.size(0), right.size(0));
    for (c10::IValue& operand : operands) {
      if (operand.toTensor().size(0) == 1) operand = operand.toTensor().expand({batch, -1, -1});
    }
  }
  kKernel(op, stack);
}

/// Whether the operands are floats that the chip multiplies, and not all alike.
bool are_mixed(std::span<const c10::IValue> operands) {
  const c10::ScalarType first = operands.front().toTensor().scalar_type();
  bool differ = false;
  for (const c10::IValue& operand : operands) {
    const c10::ScalarType dtype = operand.toTensor().scalar_type();
    if (!is_cube_float(dtype)) return false;
    differ |= dtype != first;
  }
  return differ;
}

/// The first `kOperands` arguments are tensors, and the last two of them the factors. A new result
/// has the first one's dtype, but in addmv the widest.
template <std::size_t kOperands, auto kKernel>
void of_any_floats(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto operands = arguments_of(op, stack).first(kOperands);
  const c10::ScalarType first = operands.front().toTensor().scalar_type();
  if (has_float16_products()) {
    for (c10::IValue& factor : operands.last(2)) {
      const at::Tensor& given = factor.toTensor();
      if (given.scalar_type() == at::kFloat) factor = given.to(at::kHalf).to(at::kFloat);
    }
  }
  if (!are_mixed(operands)) return kKernel(op, stack);
  call_all_in_float32(op.schema(), stack, [&](torch::jit::Stack* wide) { kKernel(op, wide); });
  if (!op.schema().is_mutable() && !is_named(op, "aten::addmv")) {
    stack->back() = stack->back().toTensor().to(first);
  }
}

/// Its parts would give the second operand's dtype for some shapes.
at::Tensor matmul(const at::Tensor& left, const at::Tensor& right) {
  const c10::ScalarType dtype = left.scalar_type();
  if (dtype == right.scalar_type() || !is_cube_float(dtype) ||
      !is_cube_float(right.scalar_type())) {
    return at::native::matmul(left, right);
  }
  return at::native::matmul(left.to(at::kFloat), right.to(at::kFloat)).to(dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using torch::CppFunction;
  m.impl("mm", CppFunction::makeFromBoxedFunction<&of_any_floats<2, mm<2>>>());
  m.impl("mm.out", CppFunction::makeFromBoxedFunction<&of_any_floats<2, run_on_host>>());
  m.impl("bmm",
         CppFunction::makeFromBoxedFunction<&of_any_floats<2, with_broadcast_batch<mm<3>>>>());
  m.impl(
      "bmm.out",
      CppFunction::makeFromBoxedFunction<&of_any_floats<2, with_broadcast_batch<run_on_host>>>());
  m.impl("addmm", CppFunction::makeFromBoxedFunction<&of_any_floats<3, addmm>>());
  for (const char* name : {"addbmm", "addbmm.out", "addbmm_", "addmm.out", "addmm_", "addmv",
                           "addmv.out", "addmv_", "baddbmm", "baddbmm.out", "baddbmm_"}) {
    m.impl(name, CppFunction::makeFromBoxedFunction<&of_any_floats<3, run_on_host>>());
  }
  m.impl("matmul", TORCH_FN(matmul));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { m.impl("matmul", TORCH_FN(matmul)); }

}  // namespace foothill::npu::aten_matmul
