#include "torch/device/hazards/operator_checks.h"

#include <c10/util/flat_hash_map.h>

#include <array>
#include <optional>
#include <utility>

#include "chip/operator_support.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/hazards/stream_order.h"
#include "torch/device/runtime/ivalues.h"

namespace foothill::npu {
namespace {

using c10::DispatchKey;
using Arguments = c10::ArrayRef<c10::IValue>;

constexpr std::string_view kAten = "aten::";

/// What there is to check in one operator. Most have nothing, and so no rule.
struct Rule {
  std::array<std::uint8_t, 3> lacks{};  ///< By generation.
  bool is_scatter_reduce = false;
  bool may_wait = false;

  int lacks_now() const { return lacks[static_cast<std::size_t>(current_chip().generation)]; }
};

bool has_values_in_its_shape(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

std::optional<Rule> rule_for(const c10::OperatorHandle& op) {
  const std::string_view name = std::string_view(op.operator_name().name).substr(kAten.size());
  const std::string& overload = op.operator_name().overload_name;
  Rule rule{.may_wait = has_values_in_its_shape(op)};
  for (std::size_t i = 0; i < rule.lacks.size(); ++i) {
    rule.lacks[i] = lacks_of(name, overload, static_cast<Generation>(i));
  }
  rule.is_scatter_reduce = name.starts_with("scatter_reduce") && overload == "two";
  const bool is_empty = rule.lacks == Rule{}.lacks && !rule.is_scatter_reduce && !rule.may_wait;
  return is_empty ? std::nullopt : std::optional(rule);
}

const Rule* find_rule(const c10::OperatorHandle& op) {
  static const auto* const rules = [] {
    auto* all = new ska::flat_hash_map<c10::OperatorHandle, Rule>;
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto known = name.name.starts_with(kAten) ? dispatcher.findSchema(name) : std::nullopt;
      if (const auto rule = known ? rule_for(*known) : std::nullopt) all->emplace(*known, *rule);
    }
    return all;
  }();
  const auto found = rules->find(op);
  return found != rules->end() ? &found->second : nullptr;
}

int lack_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return kFloat64;
    case at::kComplexFloat:
      return kComplex64;
    case at::kComplexDouble:
      return kComplex128;
    case at::kByte:
    case at::kChar:
    case at::kInt:
      return kCommonIntegers;
    case at::kBool:
    case at::kShort:
    case at::kLong:
      return kOtherIntegers;
    default:
      return 0;
  }
}

[[gnu::cold]] void report_dtype(const c10::OperatorHandle& op, c10::ScalarType dtype) {
  const char* remedy = "Compute in float32, or on the CPU.";
  if (c10::isComplexType(dtype)) {
    remedy = "Compute with the real and imaginary parts, or on the CPU.";
  } else if (dtype != at::kDouble) {
    remedy = "Cast to a floating dtype, or multiply int8 with torch_npu.npu_quant_matmul.";
  }
  report(
      {"dtype", op.operator_name().name,
       c10::str(current_chip().name, " has no ", c10::getDtypeNames(dtype).first, " kernel for it"),
       remedy});
}

[[gnu::cold]] void report_fallback(const c10::OperatorHandle& op, const char* detail = "") {
  report({"host-fallback", op.operator_name().name,
          c10::str(current_chip().name, " has no kernel for it", detail,
                   ", so it would wait for the device and run on the host"),
          "Write it with other operators, or move its tensors to the CPU yourself."});
}

void check_dtypes(const c10::OperatorHandle& op, Arguments arguments, int lacks) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    std::optional<c10::ScalarType> lacking;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      // A scalar beside the first operand takes that operand's dtype.
      if ((lack_of(tensor.scalar_type()) & lacks) != 0 && tensor.is_privateuseone() &&
          (i == 0 || tensor.dim() > 0)) {
        lacking = tensor.scalar_type();
      }
    });
    if (lacking && !op.schema().arguments()[i].is_out()) return report_dtype(op, *lacking);
  }
}

void check_scatter_reduce(const c10::OperatorHandle& op, Arguments arguments) {
  if (current_chip().generation == Generation::k950) return report_fallback(op);
  if (arguments[0].toTensor().scalar_type() != at::kFloat || arguments[4].toStringView() != "sum" ||
      !arguments[5].toBool()) {
    report_fallback(op, " but for a float32 sum with include_self");
  }
}

}  // namespace

bool check_call(const c10::OperatorHandle& op, Arguments arguments) {
  const std::string& name = op.operator_name().name;
  check_order(name, arguments);
  const Rule* rule = find_rule(op);
  if (rule == nullptr) {
    if (!name.starts_with(kAten) && !op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      report_fallback(op);
    }
    return false;
  }
  const int lacks = rule->lacks_now();
  if ((lacks & kNoKernel) != 0) {
    report_fallback(op);
    return true;
  }
  if (lacks != 0) check_dtypes(op, arguments, lacks);
  if (rule->is_scatter_reduce) check_scatter_reduce(op, arguments);
  return rule->may_wait && waits_for_device(op, arguments);
}

void check_dtype(const c10::OperatorHandle& op, c10::ScalarType dtype) {
  const Rule* rule = find_rule(op);
  if (rule != nullptr && (rule->lacks_now() & lack_of(dtype)) != 0) report_dtype(op, dtype);
}

void check_compatible_mode(const c10::OperatorHandle& op, Switchable which) {
  if (!was_switched_too_late(which)) return;
  report({"argument", op.operator_name().name,
          "use_compatible_impl came after the operator's first call, so a chip ignores it",
          "Call it at the start of the program, or set TORCH_NPU_USE_COMPATIBLE_IMPL."});
}

bool waits_for_device(const c10::OperatorHandle& op, Arguments arguments) {
  if (is_named(op, "aten::copy_")) {
    return arguments[0].toTensor().is_cpu() && !arguments[2].toBool();
  }
  if (is_named(op, "aten::_to_copy")) {
    return arguments[3].isDevice() && arguments[3].toDevice().is_cpu() && !arguments[5].toBool();
  }
  if (is_named(op, "aten::index")) {
    bool masked = false;
    for_each_tensor(arguments[1], [&](const at::Tensor& index) {
      masked |= index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
    });
    return masked;
  }
  if (is_named(op, "aten::one_hot")) return arguments[1].toInt() < 0;
  if (is_named(op, "aten::repeat_interleave")) return arguments[1].isNone();
  return has_values_in_its_shape(op);
}

bool is_checked_whole(const c10::OperatorHandle& op) {
  return is_named(op, "aten::inverse") || is_named(op, "aten::linalg_cholesky") ||
         is_named(op, "aten::repeat_interleave") || is_named(op, "aten::contiguous");
}

}  // namespace foothill::npu
