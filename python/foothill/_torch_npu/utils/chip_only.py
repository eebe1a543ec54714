"""Upstream's utilities that have a meaning only beside a chip and its toolkit."""

from typing import Any, NoReturn

import torch


def NpuExtension(name: str, sources: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"NpuExtension: {name!r} would link against CANN and libtorch_npu, which Foothill does not "
        "provide. For code that needs only PyTorch, use torch.utils.cpp_extension.CppExtension."
    )


def register_asd_hook(x: torch.Tensor | None, weight: torch.Tensor) -> None:
    """Does nothing, as upstream does wherever CANN watches for silent data corruption itself."""


def set_asd_loss_scale(loss_scale: float = 1.0) -> None:
    """Does nothing, for the same reason as `register_asd_hook`."""
