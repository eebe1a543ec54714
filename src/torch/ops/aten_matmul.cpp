// mm, bmm and addmm, and so linear and matmul, on our GEMM wherever it is the faster. Whatever else
// comes, bad arguments included, goes to PyTorch's CPU kernel.

#include <torch/library.h>

#include "kernels/cpu.h"
#include "torch/device/empty.h"
#include "torch/device/fallback.h"
#include "torch/device/operator_checks.h"
#include "torch/device/packed_copy.h"
#include "torch/device/streams.h"
#include "torch/ops/kernel_call.h"
#include "torch/ops/matrix_stack.h"
#include "torch/ops/tier.h"

namespace foothill::npu::aten_matmul {
namespace {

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
  const c10::ScalarType dtype = left.scalar_type();
  return (dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) &&
         left.dim() == rank && right.dim() == rank && left.size(-1) == right.size(-2) &&
         batch_of(left) == batch_of(right) && left.numel() > 0 && right.numel() > 0 &&
         ours_is_faster(left, right);
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right, const Epilogue& epilogue) {
  c10::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  at::Tensor out = empty(shape, left.scalar_type(), left.device());
  multiply_stacks(MatrixStack(left), MatrixStack(right), out, {epilogue});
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

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("mm", torch::CppFunction::makeFromBoxedFunction<&mm<2>>());
  m.impl("bmm", torch::CppFunction::makeFromBoxedFunction<&mm<3>>());
  m.impl("addmm", torch::CppFunction::makeFromBoxedFunction<&addmm>());
}

}  // namespace foothill::npu::aten_matmul
