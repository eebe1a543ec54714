"""AOTAutograd: running it, and reading what its functionalisation makes of custom operators."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import TracingContext
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized,
    auto_functionalized_dense,
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
    get_mutable_args,
)
from torch.fx import GraphModule, Node

from foothill._torch.dispatcher import HigherOrderOperator, OpOverload
from foothill._torch.release import remove_repeated_draws

Compiled = Callable[..., Any]
Compiler = Callable[[GraphModule, Sequence[Any]], Compiled]

# Each runs an operator on copies of what it writes. The second of a pair can spare some copies.
_BY_NAME = auto_functionalized, auto_functionalized_dense
_BY_BASE = (
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
)


def make_backend(
    forward: Compiler,
    backward: Compiler,
    decompositions: Mapping[Any, Compiled],
    keeps_input_mutations: bool,
) -> Compiler:
    """A compiler of Dynamo's graphs, from two compilers of graphs of ATen operators."""
    return aot_autograd(
        fw_compiler=lambda graph, inputs: make_boxed_func(forward(graph, inputs)),
        bw_compiler=lambda graph, inputs: make_boxed_func(
            backward(remove_repeated_draws(graph), inputs)
        ),
        decompositions=dict(decompositions),
        keep_inference_input_mutations=keeps_input_mutations,
    )


def static_inputs() -> Collection[int]:
    """The positions of the parameters and buffers, while a forward graph is being compiled."""
    metadata = TracingContext.get().fw_metadata
    return metadata.static_input_indices if metadata else ()


def writes_copies(node: Node) -> bool:
    """Whether the node is what functionalisation makes of a custom operator that writes."""
    return isinstance(node.target, HigherOrderOperator) and node.target.name().startswith(
        "auto_functionalized"
    )


def copied_arguments(call: Node) -> dict[Any, Any]:
    """What such a call writes copies of, in the order in which they follow its results.

    Empty for any other node. The keys are for `spare_copy`.
    """
    operator: Any = call.args[0] if call.args else None
    if call.target in _BY_BASE and isinstance(operator, OpOverload):
        return dict(enumerate(call.kwargs.get("_all_bases", [])))  # type: ignore[arg-type]
    if call.target in _BY_NAME:
        return {name: call.kwargs[name] for name in get_mutable_args(operator)[0]}
    return {}


def spare_copy(call: Node, key: object) -> None:
    """Makes the call write to that argument itself."""
    by_base = call.target in _BY_BASE
    option = "_only_clone_these_bases" if by_base else "_only_clone_these_tensors"
    copied: Any = call.kwargs.get(option, copied_arguments(call))
    call.target = (_BY_BASE if by_base else _BY_NAME)[1]
    call.update_kwarg(option, tuple(other for other in copied if other != key))
