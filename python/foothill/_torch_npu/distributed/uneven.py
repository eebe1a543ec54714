"""Collectives in which the ranks have different numbers of rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from foothill._torch.distributed import is_outside


def _rows_by_rank(
    tensor: torch.Tensor, sizes: Sequence[int] | None, group: dist.ProcessGroup | None
) -> list[torch.Tensor]:
    return list(
        tensor.split(list(sizes)) if sizes else tensor.tensor_split(dist.get_world_size(group))
    )


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Rank r contributes `output_split_sizes[r]` rows."""
    if is_outside(group):
        return None
    return dist.all_gather(_rows_by_rank(output, output_split_sizes, group), input, group, async_op)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Rank r receives `input_split_sizes[r]` rows of the reduction."""
    if is_outside(group):
        return None
    parts = _rows_by_rank(input, input_split_sizes, group)
    return dist.reduce_scatter(output, parts, op, group, async_op)
