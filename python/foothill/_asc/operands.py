"""The operands of vector instructions, and their extent: a count, or a mask and repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foothill._asc.arguments import instance, integer, word
from foothill._asc.tensors import LocalTensor, view_of

Mask = int | Sequence[int]
Operand = tuple[Any, int, int]
Extent = tuple[int, int | None, tuple[int, int] | None]


@dataclass
class UnaryRepeatParams:
    """Strides count 32-byte blocks: between the blocks of a repeat, and between repeats."""

    dst_blk_stride: int = 1
    src_blk_stride: int = 1
    dst_rep_stride: int = 8
    src_rep_stride: int = 8


@dataclass
class BinaryRepeatParams:
    dst_blk_stride: int = 1
    src0_blk_stride: int = 1
    src1_blk_stride: int = 1
    dst_rep_stride: int = 8
    src0_rep_stride: int = 8
    src1_rep_stride: int = 8


@dataclass
class BrcbRepeatParams:
    dst_blk_stride: int = 1
    dst_rep_stride: int = 8


def local(function: str, argument: str, tensor: object) -> Any:
    return view_of(function, argument, tensor, LocalTensor)


def strided(function: str, argument: str, tensor: object, block: int, repeat: int) -> Operand:
    return (
        local(function, argument, tensor),
        integer(function, f"{argument}_blk_stride", block),
        integer(function, f"{argument}_rep_stride", repeat),
    )


def operands(
    function: str, lanes: Extent, params: object, kind: type, **tensors: object
) -> list[Operand]:
    """The tensors, each with the strides that `params` gives under its name."""
    if params is None:
        return [(local(function, name, tensor), 1, 8) for name, tensor in tensors.items()]
    if lanes[1] is None:
        raise TypeError(f"{function}: repeat_params goes with a mask and repeat_times, not a count")
    fields = vars(instance(function, "repeat_params", params, kind))
    return [
        strided(function, name, tensor, fields[f"{name}_blk_stride"], fields[f"{name}_rep_stride"])
        for name, tensor in tensors.items()
    ]


def extent(function: str, count: Mask | None, mask: Mask | None, repeats: int | None) -> Extent:
    """A mask that is passed by position arrives as `count`."""
    if (count is None) == (mask is None) or (repeats is None and mask is not None):
        raise TypeError(f"{function}: give either count, or mask and repeat_times")
    if repeats is None:
        return integer(function, "count", count), None, None
    lanes = count if mask is None else mask
    times = integer(function, "repeat_times", repeats)
    if not isinstance(lanes, Sequence):
        return integer(function, "mask", lanes), times, None
    if len(lanes) not in (1, 2):
        raise ValueError(f"{function}: mask must have one or two words, but got {len(lanes)}")
    low, high, *_ = (*lanes, 0)
    return 0, times, (word(function, "mask", low), word(function, "mask", high))
