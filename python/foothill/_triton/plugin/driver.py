"""The `npu` device, as Triton's runtime sees it."""

from collections.abc import Callable
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from foothill._support import settings
from foothill._triton import activity


class Driver(DriverBase):
    def __init__(self) -> None:
        import torch

        from foothill import _C
        from foothill._triton import launcher

        self._npu: Any = torch.get_device_module("npu")
        self.launcher_cls = launcher.Launcher
        self.utils = launcher.Utilities()
        self.get_current_device = _C.current_device
        self.set_current_device = self._npu.set_device

    @classmethod
    def is_active(cls) -> bool:
        """Triton allows one active driver, so this gives way to a GPU's unless it is asked for."""
        from triton.backends import backends

        if not activity.is_active():
            return False
        others = (backend.driver for backend in backends.values() if backend.driver is not cls)
        is_chosen = settings.read("TRITON_DEFAULT_BACKEND") == "npu"
        return is_chosen or not any(driver.is_active() for driver in others)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", self.utils.get_arch(), 0)

    def get_current_stream(self, device: int | None = None) -> None:
        """A launch finds the current stream for itself."""
        return None

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("npu", self.get_current_device())

    def get_device_interface(self) -> Any:
        return self._npu

    def get_benchmarker(self) -> Callable[..., list[float]]:
        from foothill._triton import launcher

        return launcher.try_config

    def get_empty_cache_for_benchmark(self) -> None:
        """`triton.testing.do_bench` times kernels with the CPU's caches as they are."""
        return None

    def clear_cache(self, cache: None) -> None:
        pass


# Besides `map_python_to_cpp_type`, which serves generated launchers, a later Triton may require
# methods. Their lack must not make `import triton` fail.
Driver.__abstractmethods__ = frozenset()
