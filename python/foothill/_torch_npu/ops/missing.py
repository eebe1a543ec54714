"""The error for an operator that upstream has and Foothill lacks."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch._ops import _OpNamespace


class MissingOperatorError(NotImplementedError, AttributeError):
    """An AttributeError too, so that `hasattr` stays truthful."""


@functools.cache
def upstream_operators() -> frozenset[str]:
    """Names such as "npu::npu_gelu"."""
    lines = Path(__file__).with_name("upstream_operators.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def no_such_name(owner: str, name: str, *namespaces: str) -> AttributeError:
    """The error for `owner.name`, where upstream keeps the operators of `namespaces`."""
    if any(f"{namespace}::{name}" in upstream_operators() for namespace in namespaces):
        return MissingOperatorError(
            f"{owner}.{name} is an operator of upstream's torch_npu that Foothill does not "
            "implement. docs/operators.md lists those that it does."
        )
    return AttributeError(f"module {owner!r} has no attribute {name!r}")


class _Namespace(_OpNamespace):
    # Operators inherit this, and FX prints them by it.
    __module__ = _OpNamespace.__module__

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if f"{self.name}::{name}" not in upstream_operators():
                raise
        raise no_such_name(self.__name__, name, self.name)


def explain_in_torch_ops() -> None:
    for namespace in (torch.ops.npu, torch.ops.atb):
        namespace.__class__ = _Namespace
