// Operators that are written as calls of other operators. They read their arguments by name, so
// they need no C++ signature of thirty parameters, and no templates to unbox it.

#pragma once

#include <initializer_list>
#include <vector>

#include "torch/ops/core/call.h"

namespace foothill::npu {

struct Composed {
  /// Upstream's schema. Its namespace is `npu` unless it names another. For a first argument of
  /// `Tensor(a!) self` and a return of `Tensor(a!)`, `run` only writes, and returns nothing.
  const char* schema = nullptr;
  /// Serves the npu and Meta alike, with autocast off. It gives each return that is not a written
  /// argument, as a new tensor with the same strides whether or not the call has values.
  Results (*run)(const Call& call) = nullptr;
  /// When an input needs a gradient, autograd follows the calls that `run` makes. A graph keeps the
  /// operator whole, and its backward pass runs them again. Without this, backward raises.
  bool autograd = false;
  /// A tuned kernel does the bulk of the work.
  bool tuned = false;
  /// Arguments that raise NotImplementedError unless left at their defaults: "a, b".
  const char* lacks = "";
  /// Values or combinations that `run` refuses with NotImplementedError, in a few words.
  const char* limits = "";
  /// It draws random numbers, so a compiler must not merge two calls.
  bool seeded = false;
  /// With `autograd`, the positions of the float results that have no gradient.
  std::vector<int> statistics = {};
};

/// Defines its operators when the library loads: `const ComposedOperators kRope{{...}, {...}};`
struct ComposedOperators {
  ComposedOperators(std::initializer_list<Composed> operators);
};

/// Calls an operator by name, such as "npu::npu_rms_norm" or "npu::npu_grouped_matmul.List".
/// Arguments that are not given take their defaults.
Results invoke(const char* name, std::initializer_list<c10::IValue> positional,
               std::initializer_list<std::pair<const char*, c10::IValue>> named = {});

}  // namespace foothill::npu
