"""`triton.language.extra.cann.extension`."""

from typing import Any, NoReturn

import triton.language as tl
from triton.language.core import builtin

from foothill._triton.building import Semantic, external, plain

# A program has one core here, so its iterations run in order.
parallel = tl.range


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"triton.language.extra.cann.extension.{name} is not implemented")


def _for_each_axis(function: str, block: Any, **lists: Any) -> list[list[Any]]:
    found = [[plain(item) for item in plain(items)] for items in lists.values()]
    for name, items in zip(lists, found, strict=True):
        if len(items) != len(block.shape):
            raise ValueError(
                f"{function}: {name} must have one entry for each of {len(block.shape)} axes, "
                f"but has {len(items)}"
            )
    return found


def _indices(semantic: Semantic, numbers: list[Any]) -> list[Any]:
    indices = [semantic.to_tensor(number) for number in numbers]
    for index in indices:
        if not index.dtype.is_int() or index.numel != 1:
            raise TypeError(f"an offset or a stride must be one integer, but got {index.type}")
    return [semantic.cast(index, tl.int32) for index in indices]


@builtin
def extract_slice(
    ful: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Semantic = None
) -> Any:
    offsets, sizes, strides = _for_each_axis(
        "extract_slice", ful, offsets=offsets, sizes=sizes, strides=strides
    )
    operands = [ful, *_indices(_semantic, offsets + strides)]
    return external(_semantic, "extract_slice", operands, tl.block_type(ful.dtype, sizes))


@builtin
def insert_slice(
    ful: Any, sub: Any, offsets: Any, sizes: Any, strides: Any, _semantic: Semantic = None
) -> Any:
    offsets, sizes, strides = _for_each_axis(
        "insert_slice", ful, offsets=offsets, sizes=sizes, strides=strides
    )
    if sub.type != (expected := tl.block_type(ful.dtype, sizes)):
        raise ValueError(f"insert_slice: sub must be {expected}, but got {sub.type}")
    operands = [ful, sub, *_indices(_semantic, offsets + strides)]
    return external(_semantic, "insert_slice", operands, ful.type)


@builtin
def get_element(src: Any, indice: Any, _semantic: Semantic = None) -> Any:
    (offsets,) = _for_each_axis("get_element", src, indice=indice)
    operands = [src, *_indices(_semantic, offsets + [1] * len(offsets))]
    return external(_semantic, "extract_slice", operands, src.dtype)


@builtin
def compile_hint(
    ptr: Any, hint_name: Any, hint_val: Any = None, _semantic: Semantic = None
) -> None:
    """It steers a chip's compiler."""


@builtin
def multibuffer(src: Any, size: Any, _semantic: Semantic = None) -> None:
    """It steers a chip's compiler."""


class scope:
    """Assigns its body to the cube or to the vector cores, which here are one."""

    def __init__(self, core_mode: Any, **hints: Any) -> None:
        if plain(core_mode) not in ("cube", "vector"):
            raise ValueError(
                f"scope: core_mode must be 'cube' or 'vector', but got {plain(core_mode)!r}"
            )

    def __enter__(self) -> "scope":
        return self

    def __exit__(self, *exception: object) -> None:
        pass
