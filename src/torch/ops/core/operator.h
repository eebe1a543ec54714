// The one way to define an operator. CONTRIBUTING.md walks through an example.

#pragma once

#include <initializer_list>
#include <source_location>
#include <string>
#include <variant>
#include <vector>

#include "torch/ops/core/argument_hazards.h"

namespace foothill::npu {

/// Autograd follows the calls that `run` makes. A graph keeps the operator whole, and its backward
/// pass runs them again.
struct Autodiff {
  /// The positions of the float results that have no gradient.
  std::vector<int> statistics = {};
};

/// The call of a backward operator, while the forward pass prepares it.
class BackwardCall {
 public:
  /// Gives one of its arguments a value. Autograd saves a tensor, and checks that it stays as it
  /// is.
  virtual void set(Name argument, c10::IValue value) = 0;
  /// Makes the backward pass raise instead, with this reason.
  virtual void refuse(std::string reason) = 0;

 protected:
  ~BackwardCall() = default;
};

/// Another operator computes the gradients, as in upstream's derivatives.yaml. It is given the
/// forward arguments that have its own arguments' names, and otherwise its defaults.
struct Backward {
  /// Its name, with its namespace unless that is `npu`.
  const char* op = nullptr;
  /// The arguments whose gradients it returns, in its order: "self, gamma". Any other argument that
  /// requires a gradient makes the forward call an error.
  const char* inputs = nullptr;
  /// What its other arguments are: "dy=grad, rstd=result1, scale_value=scale". `grad` is the
  /// gradient of the first result, and `grad1` that of the second. Only the results that are
  /// bound have one. If there are several, one that got no gradient gives None.
  const char* bind = nullptr;
  /// Called after the forward pass, for what `bind` cannot say.
  void (*setup)(const Call& call, const Results& results, BackwardCall& backward) = nullptr;
  /// Arguments that may require a gradient and get none, because their values do not matter.
  const char* non_differentiable = "";
  /// Autograd can differentiate `op` in turn. Otherwise a second derivative raises.
  bool twice = false;
};

struct Operator {
  /// Upstream's schema. Its namespace is `npu` unless it names another.
  std::string schema;
  /// Serves the npu and Meta alike, with autocast off: it makes every check that needs no values
  /// before it asks has_values(). It returns each result that is not a written argument, as a new
  /// tensor whose strides do not depend on has_values().
  Results (*run)(const Call& call) = nullptr;
  /// Without one, the backward pass raises and names the operator.
  std::variant<std::monostate, Autodiff, Backward> gradient = {};
  /// The further arguments of an `.out` overload: "*, Tensor(a!) output". The results of `run` are
  /// copied there, unless they are those tensors already. A `workspace` among them is ignored, and
  /// also defines `_NAME_get_max_workspace`.
  const char* out = nullptr;
  Chips chips = Chips::kAll;
  /// A tuned kernel does the bulk of the work.
  bool tuned = false;
  /// It draws random numbers, so a compiler must not merge two calls.
  bool seeded = false;
  /// Compilers and captures see the calls that `run` makes, and not this one. `run` then returns
  /// written arguments too.
  bool decomposed = false;
  /// It also takes CPU tensors, or no tensor at all.
  bool any_device = false;
  /// Tensors that may be on the CPU beside the npu's, such as lengths: "a, b". Fake tensors would
  /// refuse that.
  const char* on_host = "";
  /// What messages call it, if not by the name in its schema.
  const char* name = nullptr;

  // docs/operators.md shows what follows. Each argument is read by `run`, lacked or ignored.

  /// Arguments that raise NotImplementedError unless left at their defaults: "a, b".
  const char* lacks = "";
  /// Values or combinations that `run` refuses with NotImplementedError, in a few words.
  const char* limits = "";
  /// Arguments that change no result, such as hints for the chip's kernel: "a, b".
  const char* ignores = "";
  /// What is inferred about it, or differs from upstream's document, in whole sentences.
  const char* notes = "";
};

/// Defines its operators when the library loads: `const Operators kOperators{{...}, {...}};`
struct Operators {
  Operators(std::initializer_list<Operator> operators,
            std::source_location source = std::source_location::current());
};

/// Calls an operator by name, such as "npu_rms_norm" or "atb::npu_ring_mla.out". Arguments that are
/// not given take their defaults.
Results invoke(const char* name, std::initializer_list<c10::IValue> positional,
               std::initializer_list<std::pair<const char*, c10::IValue>> named = {});

}  // namespace foothill::npu
