"""Checks of the types of arguments. The machine checks their values."""

import numbers
import operator
from typing import Any, TypeVar

T = TypeVar("T")


def instance(function: str, argument: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(
            f"{function}: {argument} must be a {kind.__name__}, but got {type(value).__name__}"
        )
    return value


def _index(function: str, argument: str, value: Any, limit: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{function}: {argument} must be an integer, but got {type(value).__name__}"
        ) from None
    if not -(2**63) <= number < limit:
        raise OverflowError(f"{function}: {argument} must fit 64 bits, but got {number}")
    return number


def integer(function: str, argument: str, value: object) -> int:
    return _index(function, argument, value, 2**63)


def integers(function: str, **values: object) -> list[int]:
    return [integer(function, argument, value) for argument, value in values.items()]


def word(function: str, argument: str, value: object) -> int:
    """The 64 bits of a signed or unsigned integer."""
    return _index(function, argument, value, 2**64) % 2**64


def scalar(function: str, argument: str, value: object) -> int | float:
    if isinstance(value, numbers.Integral):
        return _index(function, argument, value, 2**64)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{function}: {argument} must be a number, but got {type(value).__name__}")
