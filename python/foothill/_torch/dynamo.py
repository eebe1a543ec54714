"""Teaches Dynamo the functions of `torch.npu`, as it knows those of `torch.cuda`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import device_interface, trace_rules
from torch._dynamo.variables import (
    TorchInGraphFunctionVariable,
    UserDefinedClassVariable,
    ctx_manager,
)
from torch._dynamo.variables import torch as torch_variables
from torch._prims import rng_prims

from foothill._torch_npu import npu

# Dynamo calls these while it traces.
_CONSTANT = (
    npu.current_device,
    npu.device_count,
    npu.get_device_name,
    npu.get_soc_version,
    npu.is_available,
    npu.is_bf16_supported,
    npu.is_initialized,
)


class _Interface(device_interface.DeviceInterface):
    device = npu.device
    Event = npu.Event
    Stream = npu.Stream
    current_device = staticmethod(npu.current_device)
    set_device = staticmethod(npu.set_device)
    device_count = staticmethod(npu.device_count)
    is_available = staticmethod(npu.is_available)
    stream = staticmethod(npu.stream)
    current_stream = staticmethod(npu.current_stream)
    set_stream = staticmethod(npu.set_stream)
    synchronize = staticmethod(npu.synchronize)
    get_device_properties = staticmethod(npu.get_device_properties)  # type: ignore[assignment]
    is_bf16_supported = staticmethod(npu.is_bf16_supported)
    memory_allocated = staticmethod(npu.memory_allocated)


class _DeviceContext(ctx_manager.AcceleratorDeviceIndexVariable):
    _get_device_index_fn = staticmethod(npu._get_device_index)  # type: ignore[assignment]

    def module_name(self) -> str:
        return "torch.npu"

    def fn_name(self) -> str:
        return "device"

    def python_type(self) -> type:
        return npu.device


@functools.cache
def introduce_device() -> None:
    for name in ("npu", *(f"npu:{index}" for index in range(npu.device_count()))):
        device_interface.register_interface_for_device(name, _Interface)
    # After transfer_to_npu, Dynamo has taken this class for CUDA's.
    ctx_manager._device_context_manager_map.pop(npu.device, None)
    ctx_manager.register_device_context_manager(npu.device, _DeviceContext)
    UserDefinedClassVariable._in_graph_classes().update({npu.Event, npu.Stream})
    _introduce_functions()
    # A fake tensor has no format to read or to change, so these end a graph and run eagerly.
    for packet in (torch.ops.npu.get_npu_format, torch.ops.npu.npu_format_cast_):
        for operator in (packet, *packet.op_overloads()):
            torch._dynamo.disallow_in_graph(operator)
    _serve_npu(rng_prims.run_and_save_rng_state, _run_and_save_state)
    _serve_npu(rng_prims.run_with_rng_state, _run_with_state)


def _introduce_functions() -> None:
    torch_variables.constant_fold_functions.update(dict.fromkeys(_CONSTANT))  # type: ignore[attr-defined]
    torch_variables.constant_fold_functions_need_guards[npu.current_device] = None  # type: ignore[call-overload]

    handlers = TorchInGraphFunctionVariable._get_handlers
    handlers.cache_clear()
    like_accelerator = {
        npu.current_stream: torch.accelerator.current_stream,
        npu.synchronize: torch.accelerator.synchronize,
    }
    handlers().update({own: handlers()[known] for own, known in like_accelerator.items()})

    traced = (*_CONSTANT, *like_accelerator, npu.stream)
    trace_rules.torch_name_rule_map.append(
        {f"{f.__module__}.{f.__name__}": TorchInGraphFunctionVariable for f in traced}
    )
    trace_rules.clear_lru_cache()


def _serve_npu(operator: Any, kernel: Callable[..., Any]) -> None:
    """Activation checkpointing replays random operators, on a fixed list of devices."""
    key = torch._C.DispatchKey.BackendSelect
    others = operator.py_kernels[key]

    def select(*args: Any, **kwargs: Any) -> Any:
        leaves = [kwargs.get("device"), *(getattr(argument, "device", None) for argument in args)]
        devices = [torch.device(leaf) for leaf in leaves if leaf is not None]
        device = next((device for device in devices if device.type == "npu"), None)
        return others(*args, **kwargs) if device is None else kernel(device, *args, **kwargs)

    operator.py_kernels[key] = select
    operator._dispatch_cache.clear()


def _run_and_save_state(npu: torch.device, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return npu.get_rng_state(npu), op(*args, **kwargs)


def _run_with_state(
    npu: torch.device, state: torch.Tensor, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    before = npu.get_rng_state(npu)
    npu.set_rng_state(state, npu)
    try:
        return op(*args, **kwargs)
    finally:
        npu.set_rng_state(before, npu)
