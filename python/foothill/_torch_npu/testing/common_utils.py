"""Small helpers that upstream's tests share."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from foothill._torch_npu import npu


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    device = get_npu_device()
    npu.set_device(device)
    return device


def freeze_rng_state() -> contextlib.AbstractContextManager[None]:
    """Restores the CPU generator on the way out."""
    return torch.random.fork_rng(devices=[], device_type="npu")


def is_iterable(value: Any) -> bool:
    with contextlib.suppress(TypeError):
        iter(value)
        return True
    return False


def iter_indices(tensor: torch.Tensor) -> Iterator[Any]:
    """The index of each element: an int at rank 1, a tuple above it, and none at rank 0."""
    if tensor.dim() <= 1:
        return iter(range(len(tensor) if tensor.dim() else 0))
    return itertools.product(*map(range, tensor.shape))


def check_operators_in_prof(
    expected_operators: Iterable[str], prof: Any, unexpected_operators: Iterable[str] | None = None
) -> bool:
    """Whether a profile holds every expected operator and none of the unexpected."""
    seen = {row.key for row in prof.key_averages()}
    return seen.issuperset(expected_operators) and seen.isdisjoint(unexpected_operators or ())
