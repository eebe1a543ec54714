"""What the dialect's functions share. They run while a kernel is compiled, and build its IR."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl

Semantic = Any


def plain(value: Any) -> Any:
    """A compile-time value as Python's own."""
    return plain(value.value) if isinstance(value, tl.constexpr) else value


def external(semantic: Semantic, symbol: str, operands: Sequence[Any], result_type: Any) -> Any:
    """An operation that Triton's IR lacks. The interpreter knows it as `extern.SYMBOL`."""
    handles = [semantic.to_tensor(operand).handle for operand in operands]
    builder = semantic.builder
    ir_type = result_type.to_ir(builder)
    return tl.tensor(
        builder.create_extern_elementwise("", "", symbol, handles, ir_type, True), result_type
    )


def axis_of(function: str, block: Any, dim: Any) -> int:
    """None is the last."""
    rank = len(block.shape)
    axis = -1 if plain(dim) is None else plain(dim)
    if not -rank <= axis < rank:
        raise ValueError(f"{function}: dim must be from {-rank} to {rank - 1}, but got {axis}")
    return axis % rank
