"""Pickles name a class or a function by its module. Ours give upstream's, which a chip has too."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Defined = TypeVar("Defined")

# From the path in a pickle of ours to the path of the definition, which stored pickles may hold.
_own_paths: dict[str, str] = {}


def defined_in(module: str, name: str | None = None) -> Callable[[Defined], Defined]:
    """Says where upstream defines this, and its name there. compat/ must have it at that path."""

    def rename(defined: Any) -> Any:
        own = _path(defined)
        defined.__module__ = module
        if name:
            defined.__name__ = defined.__qualname__ = name
        _own_paths[_path(defined)] = own
        return defined

    return rename


def allow_own_paths() -> None:
    """A class that the program has marked as safe for `weights_only` is so under both paths."""
    from torch import _weights_only_unpickler as unpickler

    marked = unpickler._get_user_allowed_globals

    @functools.wraps(marked)
    def allowed() -> dict[str, Any]:
        safe = marked()
        return {_own_paths.get(path, path): value for path, value in safe.items()} | safe

    unpickler._get_user_allowed_globals = allowed


def _path(defined: Any) -> str:
    return f"{defined.__module__}.{defined.__qualname__}"
