"""Pickles name a class or a function by its module. Ours give upstream's, which a chip has too."""

from collections.abc import Callable
from typing import Any, TypeVar

Defined = TypeVar("Defined")


def defined_in(module: str, name: str | None = None) -> Callable[[Defined], Defined]:
    """Says where upstream defines this, and its name there. compat/ must have it at that path."""

    def rename(defined: Any) -> Any:
        defined.__module__ = module
        if name:
            defined.__name__ = defined.__qualname__ = name
        return defined

    return rename
