"""Stream scopes and their kin. A CPU runs them all in order, but they decide what may fuse."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect

from foothill import _C

_LIBRARY = torch.library.Library("air", "FRAGMENT")
_STREAM = "_user_stream_label"
_WAITS = {
    "streams.record_stream",
    "streams.synchronize_device",
    "streams.synchronize_event",
    "streams.synchronize_stream",
    "streams.wait_event",
    "streams.wait_stream",
}


def define_marker(schema: str, kernel: Any = lambda *args, **kwargs: None) -> None:
    """An operator that gives no result, and stays in a graph nonetheless."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    has_side_effect(getattr(torch.ops.air, name).default)


def _refuse_eager_wait(self: torch.Tensor, dependency: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("npu_wait_tensor works only in a graph that torchair compiles")


define_marker("scope_enter(str[] keys, str[] values, bool need_execute=False) -> ()")
define_marker("scope_exit(bool need_execute=False) -> ()")
_LIBRARY.define("wait_tensor(Tensor self, Tensor dependency) -> Tensor")
_LIBRARY.impl("wait_tensor", _refuse_eager_wait, "CompositeExplicitAutograd")
_LIBRARY.impl("wait_tensor", lambda self, dependency: torch.empty_like(self), "Meta")
torch.library.register_autograd("air::wait_tensor", lambda _, gradient: (gradient, None))


class _Scope:
    def __init__(self, **attributes: object) -> None:
        self._keys = list(attributes)
        self._values = [str(value) for value in attributes.values()]

    def __enter__(self) -> None:
        torch.ops.air.scope_enter(self._keys, self._values)

    def __exit__(self, *exception: object) -> None:
        torch.ops.air.scope_exit()


def npu_stream_switch(
    stream_tag: str, stream_priority: int = 0, enable_inner_parallel: bool = True
) -> _Scope:
    """Puts the operators of a `with` block on the stream of that name."""
    return _Scope(
        _user_stream_label=stream_tag,
        _user_stream_priority=stream_priority,
        _enable_inner_parallel=enable_inner_parallel,
    )


def super_kernel(scope: str | None, options: str = "") -> _Scope:
    return _Scope(_super_kernel_scope=scope or "", _super_kernel_options=options)


def limit_core_num(
    op_aicore_num: int, op_vectorcore_num: int, stream: torch.Stream | None = None
) -> _Scope:
    return _Scope(_op_aicore_num=op_aicore_num, _op_vectorcore_num=op_vectorcore_num)


def op_never_timeout(enable: bool = True) -> _Scope:
    if not isinstance(enable, bool):
        raise TypeError(
            f"op_never_timeout() argument 'enable' must be bool, but got {type(enable).__name__}."
        )
    return _Scope(_op_exec_never_timeout=enable)


def deterministic(level: int) -> _Scope:
    return _Scope(_deterministic_level=level)


def data_dump() -> _Scope:
    """Limits `dump_config.enable_dump` to the operators of a `with` block."""
    return _Scope(torchair_enable_data_dump=True)


def npu_wait_tensor(self: torch.Tensor, dependency: torch.Tensor) -> torch.Tensor:
    """Gives `self` once `dependency` is computed."""
    return torch.ops.air.wait_tensor(self, dependency)


def label_scopes(graph: Graph) -> None:
    """Sets each node's `stream_label`, which is None on the default stream, and its `scope`."""
    scopes: list[dict[str, str]] = [{}]
    for node in graph.nodes:
        if node.target is torch.ops.air.scope_enter.default:
            scopes.append(scopes[-1] | dict(zip(node.args[0], node.args[1], strict=True)))
        elif node.target is torch.ops.air.scope_exit.default:
            scopes.pop()
            if not scopes:
                raise _unpaired("scope_exit", "scope_enter")
        node.meta["scope"] = scopes[-1]
        node.meta["stream_label"] = scopes[-1].get(_STREAM, _torch_stream(node))
    if len(scopes) > 1:
        raise _unpaired("scope_enter", "scope_exit")


def _torch_stream(node: Node) -> str | None:
    """Dynamo numbers the streams of `torch.npu.stream`, and the current one is 0."""
    index = node.meta.get("custom", {}).get("stream")
    return f"stream {index}" if index else None


def _unpaired(found: str, missing: str) -> RuntimeError:
    return RuntimeError(
        f"The graph has a torch.ops.air.{found} with no {missing}: they must be called in pairs. "
        "Look for a graph break inside a scope, or for a custom pass that adds only one."
    )


def resolve_waits(graph: Graph) -> None:
    """A node's arguments are always computed before it, so a wait is only a copy."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.air.wait_tensor.default):
        node.target, node.args = torch.ops.aten.clone.default, node.args[:1]


def remove_markers(graph: Graph) -> None:
    for target in (torch.ops.air.scope_enter.default, torch.ops.air.scope_exit.default):
        for node in graph.find_nodes(op="call_function", target=target):
            graph.erase_node(node)


def uses_streams(module: GraphModule) -> bool:
    return any(
        str(node.target).startswith("streams.") or _torch_stream(node)
        for node in module.graph.nodes
    )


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
        if str(node.target).removesuffix(".default") in _WAITS and not node.users:
            module.graph.erase_node(node)
    module.recompile()


def pin_devices(graph: Graph) -> None:
    """The graph has lost its `torch.npu.device` blocks, in which "npu" meant another device."""
    current = torch.device("npu", torch.accelerator.current_device_index())
    for node in graph.nodes:
        if node.kwargs.get("device") == torch.device("npu"):
            device = getattr(node.meta.get("val"), "device", current)
            if device != current:
                node.update_kwarg("device", device)
