"""Runs programs written for Ascend NPUs, unchanged, on an ordinary CPU.

PYTEST_DONT_REWRITE: this package holds a plugin, and pytest would warn if torch imported it first.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foothill._api.explain import explain
    from foothill._api.quantize import QuantizedTensor, quantize
    from foothill._hazards import HazardError, HazardWarning, allow_hazards

__all__ = [
    "HazardError",
    "HazardWarning",
    "QuantizedTensor",
    "allow_hazards",
    "explain",
    "quantize",
]


def __getattr__(name: str) -> Any:
    # Every `import torch` imports this package, so its contents load at their first use.
    if name == "explain":
        return importlib.import_module("foothill._api.explain").explain
    if name in ("HazardError", "HazardWarning", "allow_hazards"):
        return getattr(importlib.import_module("foothill._hazards"), name)
    if name in __all__:
        return getattr(importlib.import_module("foothill._api.quantize"), name)
    if name == "testing":
        return importlib.import_module("foothill.testing")
    raise AttributeError(f"module 'foothill' has no attribute {name!r}")


class _MovedModules:
    """The last finder: serves stored pickles that name a module by a former path."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("foothill._"):
            return None
        return importlib.import_module("foothill._pickles.migration").find_spec(name)


sys.meta_path.append(_MovedModules())
