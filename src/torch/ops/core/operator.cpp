#include "torch/ops/core/operator.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "torch/device/graph/backlog.h"
#include "torch/device/graph/capture.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/storage.h"
#include "torch/device/memory/temporaries.h"
#include "torch/device/runtime/ivalues.h"
#include "torch/device/runtime/streams.h"
#include "torch/ops/collective/ranks.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/gradient.h"
#include "torch/ops/core/recomputed_gradient.h"

namespace foothill::npu {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

/// Registrations last as long as their library, which is never destroyed.
torch::Library& library_for(const c10::FunctionSchema& schema) {
  static auto* const libraries = new std::map<std::string, torch::Library>;
  const std::string space(*schema.getNamespace());
  return libraries
      ->try_emplace(space, torch::Library::FRAGMENT, space, std::nullopt, __FILE__, __LINE__)
      .first->second;
}

template <class Body>
void implement(const c10::FunctionSchema& schema, DispatchKey key, Body body) {
  struct Kernel : c10::OperatorKernel {
    explicit Kernel(Body kernel) : body(std::move(kernel)) {}
    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
      body(op, keys, *stack);
    }
    Body body;
  };
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(body)));
  library_for(schema).impl(c10::toString(schema.operator_name()).c_str(),
                           torch::dispatch(key, std::move(kernel)));
}

std::string bare_name(const c10::FunctionSchema& schema) {
  return schema.name().substr(schema.name().find("::") + 2);
}

/// A composed operator, ready to be called.
class Composition {
 public:
  Composition(const Composed& composed, const c10::FunctionSchema& schema)
      : run_(composed.run), op_(bare_name(schema)), statistics_(composed.statistics) {
    for (const auto part : std::views::split(std::string_view(composed.lacks), ',')) {
      std::string name(part.begin(), part.end());
      std::erase(name, ' ');
      const std::optional<int> position = schema.argumentIndexWithName(name);
      TORCH_INTERNAL_ASSERT(position, op_, " has no argument ", name);
      lacking_.push_back(*position);
    }
  }

  const char* op() const { return op_.c_str(); }
  const std::vector<int>& statistics() const { return statistics_; }

  void operator()(const c10::FunctionSchema& schema, Stack& stack) const {
    const std::size_t count = schema.arguments().size();
    const auto arguments = torch::jit::last(stack, count);
    const CompositeScope own_work(op());
    auto refusal = c10::make_scope_exit([&] { withdraw_from_group(schema, arguments); });
    const Call call(schema, arguments);
    refuse_lacking(schema, call);
    const c10::impl::ExcludeDispatchKeyGuard own_dtypes(c10::autocast_dispatch_keyset);
    check_order(op(), arguments);
    if (call.has_values()) check_written(schema, arguments);
    refusal.release();
    Results results = with_temporaries(schema, arguments, [&] { return results_of(call); });
    for (std::size_t i = 0; i < count; ++i) {
      if (!is_written(schema.arguments()[i])) continue;
      for_each_tensor(arguments[i], [](const at::Tensor& tensor) {
        drop_packed_copies(tensor.storage());  // Another thread may have packed it meanwhile.
        note_write(tensor);
      });
    }
    TORCH_INTERNAL_ASSERT(results.size() == schema.returns().size(), op_, " gave ", results.size(),
                          " results for ", schema);
    for (const int position : statistics_) {
      const at::Tensor& statistic = results[position].toTensor();
      if (statistic.requires_grad()) results[position] = statistic.detach();
    }
    torch::jit::drop(stack, count);
    std::ranges::move(results, std::back_inserter(stack));
  }

 private:
  /// An error from an operator that `run_` calls also names this one.
  Results results_of(const Call& call) const {
    try {
      return run_(call);
    } catch (c10::Error& error) {
      if (error.msg().find(op_) == std::string::npos) error.add_context("in " + op_);
      throw;
    }
  }

  void refuse_lacking(const c10::FunctionSchema& schema, const Call& call) const {
    for (const int position : lacking_) {
      const c10::Argument& argument = schema.arguments()[position];
      const char* name = argument.name().c_str();
      if (!call.given(name)) continue;
      TORCH_CHECK_NOT_IMPLEMENTED(!call[name].isTensor() && argument.default_value() == call[name],
                                  op_, ": ", name, " is not implemented");
    }
  }

  Results (*run_)(const Call&);
  std::string op_;
  std::vector<int> statistics_;
  std::vector<int> lacking_;
};

void mark_written(const c10::FunctionSchema& schema, const Stack& stack) {
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    for_each_tensor(arguments[i],
                    [](const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }
}

void declare(const c10::FunctionSchema& schema, const Composed& composed) {
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (composed.seeded) tags.push_back(at::Tag::nondeterministic_seeded);
  library_for(schema).def(c10::FunctionSchema(schema), std::as_const(tags));
}

/// Defines the operator with which a graph's backward pass runs the parts again.
c10::OperatorHandle define_recomputation(const c10::FunctionSchema& forward,
                                         const Composition& composition) {
  const c10::FunctionSchema schema = recomputing_schema(forward);
  declare(schema, {});
  implement(
      schema, DispatchKey::CompositeExplicitAutograd,
      [forward, composition](const c10::OperatorHandle& op, c10::DispatchKeySet, Stack& stack) {
        const auto run = [&](Stack& arguments) { composition(forward, arguments); };
        recompute_gradients(composition.op(), op.schema(), run, stack);
      });
  return *c10::Dispatcher::singleton().findOp(schema.operator_name());
}

void define_gradient(const c10::FunctionSchema& schema, const Composed& composed,
                     const Composition& composition) {
  // What draws random numbers or overwrites its input cannot run again, so a graph holds its parts.
  std::optional<c10::OperatorHandle> recomputation;
  if (!composed.seeded && !schema.is_mutable()) {
    recomputation = define_recomputation(schema, composition);
  }
  implement(schema, DispatchKey::Autograd,
            [composition, recomputation](const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                         Stack& stack) {
              bool wanted = false;
              for (const auto& value : torch::jit::last(stack, op.schema().arguments().size())) {
                for_each_tensor(value, [&](const at::Tensor& tensor) {
                  wanted |= wants_gradient(composition.op(), tensor);
                });
              }
              if (!wanted) {
                const at::AutoDispatchBelowADInplaceOrView below;
                op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
              } else if (recomputation && (is_tracing_graph() || is_capturing() || has_backlog())) {
                call_with_recomputed_gradient(composition.op(), op, *recomputation,
                                              composition.statistics(), stack);
              } else {
                composition(op.schema(), stack);
              }
            });
}

void define_functional(const c10::FunctionSchema& schema, const Composed& composed) {
  const Composition composition(composed, schema);
  declare(schema, composed);
  implement(schema, DispatchKey::CompositeExplicitAutograd,
            [composition](const c10::OperatorHandle& op, c10::DispatchKeySet, Stack& stack) {
              const at::AutoDispatchBelowADInplaceOrView below;
              if (op.schema().is_mutable()) mark_written(op.schema(), stack);
              composition(op.schema(), stack);
            });
  if (composed.autograd) define_gradient(schema, composed, composition);
}

/// The position of the written argument that `result` is, or -1.
int source_of(const c10::FunctionSchema& schema, const c10::Argument& result) {
  if (!is_written(result)) return -1;
  const auto& arguments = schema.arguments();
  const auto found = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
    return is_written(argument) &&
           argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
  });
  TORCH_INTERNAL_ASSERT(found != arguments.end(), schema, " returns an alias of no argument");
  return static_cast<int>(found - arguments.begin());
}

/// PyTorch's compiler follows writes only in operators that return no alias. So an operator that
/// returns its arguments calls an inner one that does not.
void define_aliasing(const c10::FunctionSchema& schema, const Composed& composed) {
  std::vector<int> sources;
  std::vector<c10::Argument> fresh;
  for (const c10::Argument& result : schema.returns()) {
    sources.push_back(source_of(schema, result));
    if (sources.back() < 0) fresh.push_back(result);
  }
  const c10::FunctionSchema inner =
      schema.cloneWithName("foothill::" + bare_name(schema), schema.overload_name())
          .cloneWithReturns(fresh);
  define_functional(inner, composed);
  const c10::OperatorHandle writer = *c10::Dispatcher::singleton().findOp(inner.operator_name());

  declare(schema, composed);
  implement(schema, DispatchKey::CompositeImplicitAutograd,
            [writer, sources](const c10::OperatorHandle& op, c10::DispatchKeySet, Stack& stack) {
              const Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
              Stack made = arguments;
              writer.callBoxed(made);
              auto next = made.begin();
              for (const int source : sources) {
                stack.push_back(source < 0 ? *next++ : arguments[source]);
              }
            });
}

}  // namespace

ComposedOperators::ComposedOperators(std::initializer_list<Composed> operators) {
  for (const Composed& composed : operators) {
    c10::FunctionSchema schema = torch::schema(composed.schema);
    schema.setNamespaceIfNotSet("npu");
    const bool aliasing = std::ranges::any_of(schema.returns(), is_written);
    (aliasing ? define_aliasing : define_functional)(schema, composed);
    const Entries listed{
        {schema.name(), composed.tuned, composed.lacks, composed.limits, composed.autograd}};
  }
}

Results invoke(const char* name, std::initializer_list<c10::IValue> positional,
               std::initializer_list<std::pair<const char*, c10::IValue>> named) {
  const auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName(name));
  TORCH_INTERNAL_ASSERT(op, "There is no operator ", name);
  const auto none_if_undefined = [](const c10::IValue& value) {
    return value.isTensor() && !value.toTensor().defined() ? c10::IValue() : value;
  };
  Stack stack;
  std::ranges::transform(positional, std::back_inserter(stack), none_if_undefined);
  // PyTorch's own way to fill in defaults also checks types, which fails on symbolic sizes.
  std::size_t used = 0;
  for (const c10::Argument& argument : op->schema().arguments() | std::views::drop(stack.size())) {
    const auto found = std::ranges::find_if(
        named, [&](const auto& keyword) { return argument.name() == keyword.first; });
    const bool given = found != named.end();
    TORCH_INTERNAL_ASSERT(given || argument.default_value(), name, " needs ", argument.name());
    stack.push_back(given ? none_if_undefined(found->second) : *argument.default_value());
    used += given ? 1 : 0;
  }
  TORCH_INTERNAL_ASSERT(used == named.size(), name, " lacks an argument that was named");
  op->callBoxed(stack);
  return stack;
}

}  // namespace foothill::npu
