"""Runs programs written for Ascend NPUs, unchanged, on an ordinary CPU.

PYTEST_DONT_REWRITE: this package holds a plugin, and pytest would warn if torch imported it first.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foothill._graph.explain import explain
    from foothill._hazards import HazardError, HazardWarning, allow_hazards
    from foothill._quantization import QuantizedTensor, quantize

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
        return importlib.import_module("foothill._graph.explain").explain
    if name in ("HazardError", "HazardWarning", "allow_hazards"):
        return getattr(importlib.import_module("foothill._hazards"), name)
    if name in __all__:
        return getattr(importlib.import_module("foothill._quantization"), name)
    if name == "testing":
        return importlib.import_module("foothill.testing")
    raise AttributeError(f"module 'foothill' has no attribute {name!r}")
