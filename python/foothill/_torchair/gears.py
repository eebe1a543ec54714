"""Gears: the few sizes that a dimension of an input may have."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from foothill._torch import dynamo, fx


def set_dim_gears(t: torch.Tensor, dim_gears: dict[int, Sequence[int]]) -> None:
    """Makes those dimensions of a compiled function's input dynamic, and limits their sizes."""
    if getattr(t, "dim_gears", dim_gears) != dim_gears:
        raise AssertionError("set_dim_gears: the tensor already has other gears")
    for dim, sizes in dim_gears.items():
        if not isinstance(dim, int) or not 0 <= dim < t.dim():
            raise AssertionError(
                f"set_dim_gears: a dimension must be in [0, {t.dim() - 1}], but got {dim!r}"
            )
        listed = isinstance(sizes, list | tuple) and 2 <= len(sizes) <= 100
        if not listed or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise AssertionError(
                f"set_dim_gears: dimension {dim} needs 2 to 100 positive sizes, but got {sizes!r}"
            )
        dynamo.maybe_mark_dynamic(t, dim)
    t.dim_gears = dim_gears  # type: ignore[attr-defined]


def guard_gears(module: GraphModule, example_inputs: Sequence[Any]) -> None:
    """Each test of a symbolic size becomes a guard, so a size that is no gear comes back here."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, example in zip(placeholders, example_inputs, strict=False):
        for dim, sizes in getattr(example, "dim_gears", {}).items():
            size = fx.example_value(node).shape[dim]
            if not functools.reduce(operator.or_, (size == gear for gear in sizes)):
                raise AssertionError(
                    f"The index {int(size)} of the current tensor shape is not within the range "
                    f"{sizes}"
                )
