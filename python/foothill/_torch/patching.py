"""The one way to change what a function of PyTorch's does."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

# Each original with its replacement. A test compares their signatures.
PATCHES: list[tuple[Function, Function]] = []


def wrap(original: Function, replacement: Function) -> Function:
    """Stands in for `original`, and calls `replacement(original, ...)`.

    The replacement's docstring gives the reason, and its parameters have the original's names.
    """

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    PATCHES.append((original, replacement))
    return patched


def patch(owner: object, name: str, replacement: Function) -> None:
    """Wraps a function of a module or a class."""
    setattr(owner, name, wrap(getattr(owner, name), replacement))
