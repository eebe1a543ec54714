"""What PyTorch must be told, and have changed, for `npu` to be a device."""

import sys
from typing import Any

import torch

from foothill import _C


class _CallingThreadEngine(torch._C._ImperativeEngine):
    """Runs backward on the thread that asks for it: an npu has no autograd thread of its own.

    PyTorch's switch for this is per thread, so it is set at every entry.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)


def register() -> None:
    module = sys.modules["foothill._npu"]
    if getattr(torch, "npu", None) is module:
        return
    _C.install()
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.autograd.Variable._execution_engine = _CallingThreadEngine()
