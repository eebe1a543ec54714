"""Copies between memories."""

from dataclasses import dataclass

from foothill._asc.arguments import instance, integer, integers, scalar
from foothill._asc.blocks import core
from foothill._asc.dtypes import DataType
from foothill._asc.tensors import Tensor, view_of


@dataclass
class DataCopyParams:
    """`block_count` bursts of `block_len`. A stride is the gap between one burst and the next."""

    block_count: int = 1
    block_len: int = 0
    src_stride: int = 0
    dst_stride: int = 0


@dataclass
class DataCopyExtParams(DataCopyParams):
    rsv: int = 0  # Reserved, and without effect on a chip too.


@dataclass
class DataCopyPadParams:
    """Paddings count elements. Unless `is_pad`, they are left undefined."""

    is_pad: bool = False
    left_padding: int = 0
    right_padding: int = 0
    padding_value: float = 0


@dataclass
class DataCopyPadExtParams(DataCopyPadParams):
    pass


def _bursts(function: str, params: object) -> tuple[int, ...]:
    given = instance(function, "params", params, DataCopyParams)
    fields = ("block_count", "block_len", "src_stride", "dst_stride")
    return tuple(integer(function, field, getattr(given, field)) for field in fields)


def data_copy(
    dst: Tensor,
    src: Tensor,
    count: int | DataCopyParams | None = None,
    *,
    params: DataCopyParams | None = None,
) -> None:
    """Copies `count` elements, or bursts whose lengths and gaps count 32-byte blocks."""
    name = "data_copy"
    if (count is None) == (params is None):
        raise TypeError(f"{name}: give either count or params")
    views = view_of(name, "dst", dst), view_of(name, "src", src)
    if count is None or isinstance(count, DataCopyParams):
        core(name).copy_bursts(*views, _bursts(name, params or count))
    else:
        core(name).copy_elements(*views, integer(name, "count", count))


def data_copy_pad(
    dst: Tensor, src: Tensor, params: DataCopyParams, pad_params: DataCopyPadParams | None = None
) -> None:
    """Lengths count bytes. Gaps count bytes in global memory, and 32-byte blocks on the chip."""
    name = "data_copy_pad"
    padding = None
    if pad_params is not None:
        pad = instance(name, "pad_params", pad_params, DataCopyPadParams)
        sides = integers(name, left_padding=pad.left_padding, right_padding=pad.right_padding)
        padding = (*sides, scalar(name, "padding_value", pad.padding_value) if pad.is_pad else None)
    core(name).copy_padded(
        view_of(name, "dst", dst), view_of(name, "src", src), _bursts(name, params), padding
    )


def _set_atomic(operation: str, dtype: DataType | None) -> None:
    name = f"set_atomic_{operation}"
    element = "" if dtype is None else instance(name, "dtype", dtype, DataType).name
    core(name).set_atomic(operation, element)


def set_atomic_add(dtype: DataType | None = None) -> None:
    _set_atomic("add", dtype)


def set_atomic_max(dtype: DataType | None = None) -> None:
    _set_atomic("max", dtype)


def set_atomic_min(dtype: DataType | None = None) -> None:
    _set_atomic("min", dtype)


def set_atomic_none() -> None:
    _set_atomic("none", None)
