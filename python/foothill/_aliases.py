"""Makes one of our packages importable under upstream's name for it."""

import importlib
import pkgutil
import sys
from types import ModuleType


def alias_package(alias: str, package: ModuleType) -> None:
    """Covers its public submodules too, which an import by the alias would otherwise run again."""
    sys.modules[alias] = package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not child.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{child.name}")
            alias_package(f"{alias}.{child.name}", module)
