"""Decides whether a node can be part of a loop, and states its results as terms."""

import dataclasses
import math
from typing import Any

import torch
from torch.fx import Node, map_arg

from foothill._C import Sink
from foothill._torch.dispatcher import schema_of
from foothill._torch.symbolic_shapes import traced_size
from foothill._torchair.loops.formulas import FLOATS, FORMULAS, Formula, UnfusableError, require
from foothill._torchair.loops.terms import Result, Term, rounded
from foothill._torchair.passes import nodes
from foothill._torchair.passes.nodes import aten, value

_MAX_RANK = 8
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


@dataclasses.dataclass(frozen=True)
class Lowered:
    rows: tuple[Any, ...]  # The sizes of all axes but the last.
    results: dict[Node, Result]  # By the node itself, or by those that pick its several results.
    final: set[Node]  # Results without those rows, which the rest of the loop cannot use.


def lower(node: Node) -> Lowered | None:
    formula = FORMULAS.get(node.target) if node.op == "call_function" else None
    try:
        return _lower(node, formula) if formula else None
    except UnfusableError:
        return None


def constant_of(node: Node) -> float | None:
    """The number with which a node fills a 0-d float tensor."""
    if node.target is not aten.scalar_tensor.default or value(node) is None:
        return None
    number, dtype = node.args[0], value(node).dtype
    if isinstance(number, int | float) and dtype in FLOATS and _fits(number, dtype):
        return number
    return None


def memory_order(fake: torch.Tensor) -> list[int]:
    """The axes of a dense tensor, the outermost first."""
    axes = [axis for axis in range(fake.dim()) if traced_size(fake.shape[axis]) > 1]
    ordered = iter(sorted(axes, key=lambda axis: -traced_size(fake.stride()[axis])))
    return [next(ordered) if axis in axes else axis for axis in range(fake.dim())]


def _lower(node: Node, formula: Formula) -> Lowered:
    tensors: list[torch.Tensor] = []

    def leaf(argument: Node) -> Any:
        fake = value(argument)
        if isinstance(fake, _SYMBOLIC):
            return Term("number", source=argument)
        require(isinstance(fake, torch.Tensor))
        if fake.is_cpu and fake.dim() == 0:
            require(fake.is_floating_point() and torch.Tag.pointwise in node.target.tags)  # type: ignore[union-attr]
            return Term("number", source=argument, fake=fake)
        require(fake.dtype in formula.takes and _is_plain(fake))
        if (constant := constant_of(argument)) is not None:
            return dataclasses.replace(rounded(constant, fake.dtype), fake=fake)
        tensors.append(fake)
        return Term("input", source=argument, fake=fake)

    given = list(nodes.arguments(node).values())
    require(not any(isinstance(each, complex) for each in given))
    arguments: Any = map_arg(given, leaf)
    require(tensors)
    results = _by_node(node, formula.function(*arguments))
    for fake in map(value, results):
        require(isinstance(fake, torch.Tensor) and fake.dtype in formula.gives and _is_plain(fake))
        require(all(tensor.device == fake.device for tensor in tensors))
        if not nodes.is_view(node):
            require(all(_fits(each, fake.dtype) for each in _scalars(node)))
            require(memory_order(fake)[-1:] == list(range(fake.dim()))[-1:])

    rows = tuple((tensors[0] if formula.reduces else value(node)).shape[:-1])
    final = {
        each
        for each, result in results.items()
        if result.sink != Sink.ELEMENTS or (formula.reduces and value(each).dim() == len(rows))
    }
    return Lowered(rows, results, final)


def _scalars(node: Node) -> list[float]:
    """The constants that the operator computes with, as opposed to axes and bounds."""
    pairs = zip(schema_of(node.target).arguments, nodes.arguments(node).values(), strict=True)
    return [
        given
        for argument, given in pairs
        if isinstance(given, int | float) and str(argument.type) != "int"
    ]


def _by_node(node: Node, made: Any) -> dict[Node, Result]:
    by_node = {node: made}
    if isinstance(made, tuple):
        require(node.users and all(map(nodes.is_getitem, node.users)))
        by_node = {user: made[user.args[1]] for user in node.users}  # type: ignore[index]
    return {
        key: each if isinstance(each, Result) else Result(each) for key, each in by_node.items()
    }


def _is_plain(fake: torch.Tensor) -> bool:
    if fake.device.type != "npu" or fake.layout != torch.strided or fake.is_nested:
        return False
    return fake.dim() <= _MAX_RANK and all(traced_size(size) > 0 for size in fake.shape)


def _fits(number: float, dtype: torch.dtype) -> bool:
    """Some operators refuse a number that overflows their dtype."""
    return dtype not in FLOATS or math.isinf(number) or not abs(number) > torch.finfo(dtype).max
