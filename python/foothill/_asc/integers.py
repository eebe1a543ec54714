"""The language's integers: Python's, with `ceildiv`."""

import builtins
import operator
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex


def _keeping_type(name: str) -> Callable[..., Any]:
    method = getattr(int, name)

    def apply(*operands: Any) -> Any:
        result = method(*operands)
        return Int(result) if type(result) is int else result

    return apply


class Int(int):
    """An integer whose arithmetic gives more of its kind."""

    __slots__ = ()

    def ceildiv(self, divisor: SupportsIndex) -> "Int":
        return ceildiv(self, divisor)


for _name in (
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "pow",
    "lshift",
    "rshift",
    "and",
    "or",
    "xor",
):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Int, _method, _keeping_type(_method))
for _method in ("__neg__", "__pos__", "__abs__", "__invert__"):
    setattr(Int, _method, _keeping_type(_method))


def ceildiv(value: SupportsIndex, divisor: SupportsIndex) -> Int:
    return Int(-(-operator.index(value) // operator.index(divisor)))


def range(*bounds: SupportsIndex) -> Iterator[Int]:
    """As the built-in one, but its values have `ceildiv`."""
    return map(Int, builtins.range(*bounds))
