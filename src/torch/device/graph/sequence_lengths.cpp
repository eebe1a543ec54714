#include "torch/device/graph/sequence_lengths.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

namespace foothill::npu {
namespace {

bool takes_context_lengths(const std::string& name) {
  return name == "atb::_npu_paged_attention" || name.ends_with("::npu_multi_head_latent_attention");
}

}  // namespace

bool takes_lengths(const c10::FunctionSchema& schema) {
  if (takes_context_lengths(schema.name())) return true;
  // Of upstream's other operators, only dense attention reads its lengths on the host. A user's
  // own operator does if it names them as those do.
  const bool is_dense_attention =
      schema.argumentIndexWithName("query") && schema.argumentIndexWithName("input_layout");
  return (is_dense_attention || !schema.name().starts_with("npu::")) &&
         std::ranges::any_of(schema.arguments(), [](const c10::Argument& argument) {
           return argument.name().starts_with("actual_seq");
         });
}

bool awaits_lengths(const Step& step) {
  const c10::FunctionSchema& schema = step.op.schema();
  const std::string& name = schema.name();
  if (name == "npu::npu_fusion_attention_v3" || name == "npu::npu_fusion_attention_grad_v3") {
    const std::optional<int> layout = schema.argumentIndexWithName("input_layout");
    return layout && step.arguments[*layout].toStringView() != "BNSD";
  }
  if (name.ends_with("::npu_multi_head_latent_attention")) return schema.is_mutable();
  return takes_context_lengths(name) || name.starts_with("npu::npu_fused_infer_attention_score");
}

void set_lengths(const c10::FunctionSchema& schema, std::vector<c10::IValue>& arguments,
                 const Lengths& lengths) {
  for (const auto& [name, values] : lengths) {
    const std::optional<int> index = schema.argumentIndexWithName(name);
    if (!index) continue;
    c10::IValue& argument = arguments[*index];
    if (values && argument.isTensor() && argument.toTensor().is_cpu()) {
      argument = at::tensor(*values, at::kLong).to(argument.toTensor().scalar_type());
      continue;
    }
    TORCH_CHECK(argument.isNone() || argument.isIntList(), "NPUGraph.update: ", name, " of ",
                schema.operator_name(), " is not a list of integers");
    argument = values;
  }
}

}  // namespace foothill::npu
