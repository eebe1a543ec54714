"""What PyTorch must be told, and have changed, for `npu` to be a device."""

import enum
import functools
import sys
from typing import Any

import torch

from foothill import _C
from foothill._support import aliases
from foothill._torch import serialization


class _CallingThreadEngine(torch._C._ImperativeEngine):
    """Runs backward on the thread that asks for it: an npu has no autograd thread of its own.

    PyTorch's switch for this is per thread, so it is set at every entry.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


def _name_the_device_in_dlpack() -> None:
    """PyTorch's method knows the device only by the name it had before it became `npu`."""
    original = torch.Tensor.__dlpack_device__

    @functools.wraps(original)
    def dlpack_device(self: torch.Tensor) -> tuple[enum.IntEnum, int]:
        if self.device.type != "npu":
            return original(self)
        return torch.utils.dlpack.DLDeviceType.kDLExtDev, self.device.index

    torch.Tensor.__dlpack_device__ = dlpack_device  # type: ignore[method-assign]


def _keep_data_parallel_in_place() -> None:
    """DataParallel would spread even a CPU model over the npus, with code that only CUDA has.

    Told of no device, it calls its module on the whole batch.
    """
    module: Any = sys.modules["torch.nn.parallel.data_parallel"]
    available = module._get_available_device_type
    module._get_available_device_type = lambda: None if available() == "npu" else available()


def _let_higher_order_operators_be_captured() -> None:
    """Their dispatcher is Python, and has no fallback: a key must have a kernel or be skipped."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_C.capture_key)
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_C.capture_key)


def register() -> None:
    module = sys.modules["foothill._torch_npu.npu"]
    if getattr(torch, "npu", None) is module:
        return
    _C.install()
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", module)
    aliases.alias_package("torch.npu", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    lazy_parameter = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    lazy_parameter._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
    _name_the_device_in_dlpack()
    _keep_data_parallel_in_place()
    _let_higher_order_operators_be_captured()
    serialization.register()
    torch.autograd.Variable._execution_engine = _CallingThreadEngine()
