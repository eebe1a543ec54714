"""Expressions over the nodes of a graph, in the instructions of a fused loop.

A term is a float32 matrix with the loop's rows. src/kernels/elementwise/program.cpp lists the
instructions.
"""

import dataclasses
from typing import Any, TypeAlias

import torch

from foothill._C import Sink

Operand: TypeAlias = "Term | float"

ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16"}


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An instruction and its operands. A leaf, "input" or "number", has a `source` instead."""

    name: str
    operands: tuple["Term", ...] = ()
    source: Any = None  # A node or a constant.
    fake: Any = None  # The traced value of a leaf that is a tensor.

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __add__(self, other: Operand) -> "Term":
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> "Term":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Term":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Term":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Term":
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> "Term":
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> "Term":
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Term":
        return apply("div", other, self)

    def __lt__(self, other: Operand) -> "Term":
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> "Term":
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> "Term":
        return apply("lt", other, self)


@dataclasses.dataclass(frozen=True)
class Result:
    """A tensor that an operator gives: a term's elements, or its sums over the rows."""

    term: Term
    sink: Sink = Sink.ELEMENTS


def term(operand: Operand) -> Term:
    return operand if isinstance(operand, Term) else Term("number", source=float(operand))


def apply(name: str, *operands: Operand) -> Term:
    return Term(name, tuple(map(term, operands)))


def rounded(operand: Operand, dtype: torch.dtype | None) -> Term:
    return apply(ROUNDINGS[dtype], operand) if dtype in ROUNDINGS else term(operand)
