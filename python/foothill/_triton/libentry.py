"""`triton.runtime.libentry`."""

from collections.abc import Callable
from typing import TypeVar

_Kernel = TypeVar("_Kernel")


def libentry() -> Callable[[_Kernel], _Kernel]:
    """On a chip it shortens a launch, and changes no result."""
    return lambda kernel: kernel
