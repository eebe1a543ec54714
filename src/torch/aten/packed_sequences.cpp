// Packed sequences. On a chip they keep their padding: the data has a row for every step of the
// longest sequence and every member of the batch. Everything here is made of differentiable
// operators, and so is registered above autograd too.

#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <tuple>

#include "torch/device/fallback/fallback.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/hazards/operator_checks.h"

namespace foothill::npu::aten_packed_sequences {
namespace {

using at::Tensor;

/// Whether `data` has the chip's layout. If not, it was packed on the CPU.
bool is_padded(const char* op, const Tensor& data, const Tensor& batch_sizes) {
  TORCH_CHECK(batch_sizes.is_cpu() && batch_sizes.dim() == 1 && batch_sizes.numel() > 0, op,
              ": batch_sizes must be a vector on the CPU, but got shape ", batch_sizes.sizes(),
              " on ", batch_sizes.device());
  if (data.size(0) == batch_sizes.size(0) * batch_sizes[0].item<std::int64_t>()) return true;
  report({"argument", op, "a chip cannot read sequences that were packed on the CPU",
          "Move the padded tensor to the device, and pack it there."});
  return false;
}

/// [steps, batch], on the CPU: where the sequences have elements.
Tensor occupancy(const Tensor& batch_sizes) {
  return at::arange(batch_sizes[0].item(), batch_sizes.options()).lt(batch_sizes.unsqueeze(1));
}

std::tuple<Tensor, Tensor> pack(const Tensor& input, const Tensor& lengths, bool batch_first) {
  TORCH_CHECK(input.dim() >= 2 && input.numel() > 0, "pack_padded_sequence: input must have two ",
              "dimensions or more and not be empty, but got shape ", input.sizes());
  const Tensor by_step = batch_first ? input.transpose(0, 1) : input;
  const Tensor stand_in = at::empty(by_step.sizes().slice(0, 2), at::TensorOptions(at::kBool));
  const Tensor batch_sizes =
      std::get<1>(at::native::_pack_padded_sequence(stand_in, lengths, /*batch_first=*/false));
  return {
      by_step.narrow(0, 0, batch_sizes.size(0)).clone(c10::MemoryFormat::Contiguous).flatten(0, 1),
      batch_sizes};
}

std::tuple<Tensor, Tensor> pad(const Tensor& data, const Tensor& batch_sizes, bool batch_first,
                               const c10::Scalar& padding_value, std::int64_t total_length) {
  constexpr const char* kOp = "aten::_pad_packed_sequence";
  if (!is_padded(kOp, data, batch_sizes)) {
    return at::native::_pad_packed_sequence(data, batch_sizes, batch_first, padding_value,
                                            total_length);
  }
  const std::int64_t steps = batch_sizes.size(0);
  TORCH_CHECK(total_length <= 0 || total_length >= steps, kOp, ": total_length must be at least ",
              steps, ", the longest sequence, but got ", total_length);
  const Tensor occupied = occupancy(batch_sizes);
  if (total_length > steps || (!padding_value.equal(0) && !occupied.all().item<bool>())) {
    report({"argument", kOp, "a chip ignores total_length and padding_value",
            "Pad and fill the result yourself."});
  }
  const Tensor by_step = data.unflatten(0, occupied.sizes());
  const Tensor padded = batch_first ? by_step.transpose(0, 1) : by_step;
  return {padded.clone(c10::MemoryFormat::Contiguous), occupied.sum(0)};
}

/// PyTorch's layers take the rows without the padding. Their output has zeros there.
void recurrent_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr auto kParts = c10::DispatchKey::CompositeImplicitAutograd;
  const auto arguments = arguments_of(op, stack);
  const char* name = op.operator_name().name.c_str();
  const Tensor data = arguments[0].toTensor();
  const Tensor& batch_sizes = arguments[1].toTensor();
  if (!is_padded(name, data, batch_sizes) || batch_sizes.sum().item().equal(data.size(0))) {
    return op.callBoxedForDispatchKey(kParts, *stack);
  }
  if (!is_named(op, "aten::lstm")) {
    report({"argument", name, "on a chip only LSTM reads packed sequences of unequal lengths",
            "Run it on the padded tensor."});
  }
  const Tensor rows = occupancy(batch_sizes).flatten().nonzero().flatten().to(data.device());
  arguments[0] = data.index_select(0, rows);
  op.callBoxedForDispatchKey(kParts, *stack);
  c10::IValue& output = results_of(op, stack).front();
  const Tensor dense = output.toTensor();
  output = dense.new_zeros({data.size(0), dense.size(1)}).index_copy(0, rows, dense);
}

void register_kernels(torch::Library& m) {
  m.impl("_pack_padded_sequence", TORCH_FN(pack));
  m.impl("_pad_packed_sequence", TORCH_FN(pad));
  for (const char* name : {"lstm.data", "gru.data", "rnn_tanh.data", "rnn_relu.data"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&recurrent_layer>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_kernels(m); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_kernels(m); }

}  // namespace foothill::npu::aten_packed_sequences
