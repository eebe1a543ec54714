"""Turns the terms of a loop into the program that `_C.FusedLoop` takes."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from foothill._C import Sink
from foothill._torchair.loops.lowering import memory_order
from foothill._torchair.loops.terms import ROUNDINGS, Result, Term
from foothill._torchair.passes.nodes import value

_PRECISIONS = {name: dtype for dtype, name in ROUNDINGS.items()}
# These can round their own results.
_ARITHMETIC = ("add", "sub", "mul", "div")
_COMPARISONS = ("eq", "ne", "lt", "le")
# For each instruction whose result needs no more digits than some operands have, those operands.
_PRESERVING = {
    **dict.fromkeys(("neg", "abs", "relu", "amax", "amin", "slice", "expand"), slice(1)),
    **dict.fromkeys(("maximum", "minimum", "cat"), slice(2)),
    "where": slice(1, 3),
}


@dataclasses.dataclass
class Program:
    instructions: list[tuple[str, list[int], torch.dtype]]
    outputs: list[tuple[int, Sink, torch.dtype, list[int]]]
    tensors: list[Node]
    numbers: list[Node | float]


@dataclasses.dataclass
class _Instruction:
    name: str
    operands: tuple[int, ...]
    source: Any
    exact_in: frozenset[torch.dtype]  # The 16-bit floats that hold each of its values.
    precision: torch.dtype = torch.float32


def assemble(results: Mapping[Node, Result], outputs: Sequence[Node]) -> Program:
    """`results` are those of all the loop's nodes, in the graph's order."""
    listing = _Listing()
    for node, result in results.items():
        listing.define(node, result)
    stored = [listing.unrounded[node] for node in outputs]
    live = listing.needed_for(stored)
    # A store rounds by itself. But if the loop has the rounded value anyway, the other can go.
    stored = [
        listing.rounded[node] if listing.rounded.get(node) in live else index
        for node, index in zip(outputs, stored, strict=True)
    ]
    place = listing.compact(stored)
    kept = listing.instructions
    return Program(
        [(each.name, list(each.operands), each.precision) for each in kept],
        [
            (place[index], results[node].sink, value(node).dtype, memory_order(value(node)))
            for node, index in zip(outputs, stored, strict=True)
        ],
        [each.source for each in kept if each.name == "input"],
        [each.source for each in kept if each.name == "number"],
    )


class _Listing:
    """Instructions in order, no two alike."""

    def __init__(self) -> None:
        self.instructions: list[_Instruction] = []
        self.unrounded: dict[Node, int] = {}
        self.rounded: dict[Node, int] = {}
        self._known: dict[tuple[str, tuple[int, ...], str], int] = {}

    def define(self, node: Node, result: Result) -> None:
        index, dtype = self._emit(result.term), value(node).dtype
        last = self.instructions[index]
        if result.sink != Sink.ELEMENTS:
            self.unrounded[node] = index
            return
        self.unrounded[node] = last.operands[0] if last.name == ROUNDINGS.get(dtype) else index
        self.rounded[node] = self._add(ROUNDINGS[dtype], (index,)) if dtype in ROUNDINGS else index

    def needed_for(self, roots: Sequence[int]) -> set[int]:
        needed = set(roots)
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed.update(self.instructions[index].operands)
        return needed

    def compact(self, roots: Sequence[int]) -> dict[int, int]:
        """Drops what is dead, and folds roundings into arithmetic. Returns the new positions."""
        live = {index: self.instructions[index] for index in sorted(self.needed_for(roots))}
        uses = collections.Counter([*roots, *(i for each in live.values() for i in each.operands)])
        place: dict[int, int] = {}
        self.instructions = []
        for index, each in live.items():
            source = each.operands[0] if each.name in _PRECISIONS else None
            if source is not None and live[source].name in _ARITHMETIC and uses[source] == 1:
                live[source].precision = _PRECISIONS[each.name]
                place[index] = place[source]
            else:
                each.operands = tuple(place[operand] for operand in each.operands)
                place[index] = len(self.instructions)
                self.instructions.append(each)
        return place

    def _emit(self, term: Term) -> int:
        if term.name == "input" and term.source in self.rounded:
            return self.rounded[term.source]
        return self._add(term.name, tuple(map(self._emit, term.operands)), term.source)

    def _add(self, name: str, operands: tuple[int, ...], source: Any = None) -> int:
        if name in _PRECISIONS and _PRECISIONS[name] in self.instructions[operands[0]].exact_in:
            return operands[0]
        if name in ("sum", "mean"):
            summed = self.instructions[operands[0]]
            if summed.name == "mul" and summed.operands[0] == summed.operands[1]:
                name, operands = f"{name}_of_squares", summed.operands[:1]
        # The text tells 0.0 from -0.0, and a node by its name.
        index = self._known.setdefault(
            (name, operands, f"{type(source)} {source}"), len(self.instructions)
        )
        if index == len(self.instructions):
            exact_in = self._exact_in(name, operands, source)
            self.instructions.append(_Instruction(name, operands, source, exact_in))
        return index

    def _exact_in(
        self, name: str, operands: tuple[int, ...], source: Any
    ) -> frozenset[torch.dtype]:
        every = frozenset(ROUNDINGS)
        if name == "input":
            dtype = value(source).dtype
            return every & {dtype} if dtype.is_floating_point else every
        if name in _PRESERVING:
            chosen = operands[_PRESERVING[name]]
            return every.intersection(*(self.instructions[index].exact_in for index in chosen))
        if name in _PRECISIONS:
            return frozenset({_PRECISIONS[name]})
        return every if name in _COMPARISONS or source == 0 else frozenset()
