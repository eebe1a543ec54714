"""Makes one of our packages importable under upstream's name for it."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def alias_package(alias: str, package: ModuleType) -> None:
    """Covers its public submodules too, which an import by the alias would otherwise run again."""
    sys.modules[alias] = package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not child.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{child.name}")
            alias_package(f"{alias}.{child.name}", module)


def lazy_names(source: str, *names: str) -> Callable[[str], Any]:
    """A module's `__getattr__` that takes these names from a module that is slow to import."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {source!r} has no attribute {name!r}")
        return getattr(importlib.import_module(source), name)

    return find


def lazy_submodule(path: str, others: Callable[[str], Any]) -> Callable[[str], Any]:
    """A package's `__getattr__` that imports one submodule, and asks `others` for other names."""
    child = path.rpartition(".")[2]
    return lambda name: importlib.import_module(path) if name == child else others(name)
