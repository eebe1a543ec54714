"""Streams and scopes in a graph. A CPU runs them all in order, but they decide what may fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from foothill import _C
from foothill._torch import fx, release
from foothill._torchair.scope import SCOPE_ENTER, SCOPE_EXIT, WAIT_TENSOR

_STREAM = "_user_stream_label"


def label_scopes(graph: Graph) -> None:
    """Sets each node's `stream_label`, which is None on the default stream, and its `scope`."""
    scopes: list[dict[str, str]] = [{}]
    for node in graph.nodes:
        if node.target is SCOPE_ENTER:
            scopes.append(scopes[-1] | dict(zip(node.args[0], node.args[1], strict=True)))
        elif node.target is SCOPE_EXIT:
            scopes.pop()
            if not scopes:
                raise _unpaired("scope_exit", "scope_enter")
        node.meta["scope"] = scopes[-1]
        node.meta["stream_label"] = scopes[-1].get(_STREAM, _torch_stream(node))
    if len(scopes) > 1:
        raise _unpaired("scope_enter", "scope_exit")


def _torch_stream(node: Node) -> str | None:
    index = release.stream_index(node)
    return f"stream {index}" if index else None


def _unpaired(found: str, missing: str) -> RuntimeError:
    return RuntimeError(
        f"The graph has a torch.ops.air.{found} with no {missing}: they must be called in pairs. "
        "Look for a graph break inside a scope, or for a custom pass that adds only one."
    )


def resolve_waits(graph: Graph) -> None:
    """A node's arguments are always computed before it, so a wait is only a copy."""
    for node in graph.find_nodes(op="call_function", target=WAIT_TENSOR):
        node.target, node.args = torch.ops.aten.clone.default, node.args[:1]


def remove_markers(graph: Graph) -> None:
    for target in (SCOPE_ENTER, SCOPE_EXIT):
        for node in graph.find_nodes(op="call_function", target=target):
            graph.erase_node(node)


def uses_streams(module: GraphModule) -> bool:
    return any(fx.is_stream_call(node) or release.stream_index(node) for node in module.graph.nodes)


def in_order(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph that has lost its streams and waits: what they ordered must not look a race."""

    def run(*args: Any) -> Any:
        _C.order_all_streams()
        results = compiled(*args)
        _C.order_all_streams()
        return results

    return run


def remove_waits(module: GraphModule) -> None:
    """Clears Dynamo's graph of waits, which end at once here but would stop fusions."""
    for node in list(module.graph.nodes):
        if fx.is_stream_wait(node) and not node.users:
            module.graph.erase_node(node)
    module.recompile()


def pin_devices(graph: Graph) -> None:
    """The graph has lost its `torch.npu.device` blocks, in which "npu" meant another device."""
    current = torch.device("npu", _C.current_device())
    for node in graph.nodes:
        if node.kwargs.get("device") == torch.device("npu"):
            device = getattr(node.meta.get("val"), "device", current)
            if device != current:
                node.update_kwarg("device", device)
