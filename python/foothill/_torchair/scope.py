"""`torchair.scope`. Each scope leaves markers in the graph, which passes/streams.py reads."""

from typing import Any

import torch

from foothill._torch import fx

_LIBRARY = torch.library.Library("air", "FRAGMENT")


def define_marker(schema: str, kernel: Any = lambda *args, **kwargs: None) -> None:
    """An operator that gives no result, and stays in a graph nonetheless."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    fx.keep_in_graphs(getattr(torch.ops.air, name).default)


def _refuse_eager_wait(self: torch.Tensor, dependency: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("npu_wait_tensor works only in a graph that torchair compiles")


define_marker("scope_enter(str[] keys, str[] values, bool need_execute=False) -> ()")
define_marker("scope_exit(bool need_execute=False) -> ()")
_LIBRARY.define("wait_tensor(Tensor self, Tensor dependency) -> Tensor")
_LIBRARY.impl("wait_tensor", _refuse_eager_wait, "CompositeExplicitAutograd")
_LIBRARY.impl("wait_tensor", lambda self, dependency: torch.empty_like(self), "Meta")
torch.library.register_autograd("air::wait_tensor", lambda _, gradient: (gradient, None))

SCOPE_ENTER = torch.ops.air.scope_enter.default
SCOPE_EXIT = torch.ops.air.scope_exit.default
WAIT_TENSOR = torch.ops.air.wait_tensor.default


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
