"""The vector unit's reductions. An index is an integer in the bits of an element."""

from collections.abc import Callable

from foothill._asc.arguments import instance, integer
from foothill._asc.blocks import core
from foothill._asc.enums import ReduceOrder
from foothill._asc.operands import Mask, extent, local, strided
from foothill._asc.tensors import LocalTensor


def _of_everything(name: str) -> Callable[..., None]:
    def instruction(
        dst: LocalTensor,
        src: LocalTensor,
        work: LocalTensor,
        count: Mask | None = None,
        repeat_times: int | None = None,
        src_rep_stride: int = 8,
        cal_index: bool = False,
        *,
        mask: Mask | None = None,
    ) -> None:
        """dst[0] is the result, and with `cal_index` dst[1] is its index. `work` is overwritten."""
        if isinstance(repeat_times, bool):  # By position, cal_index follows a count.
            cal_index = repeat_times
            repeat_times = None
        if cal_index and name == "reduce_sum":
            raise TypeError(f"{name}: a sum has no index, but got cal_index")
        if repeat_times is None and src_rep_stride != 8:
            raise TypeError(
                f"{name}: src_rep_stride goes with a mask and repeat_times, not a count"
            )
        core(name).reduce(
            name,
            local(name, "dst", dst),
            strided(name, "src", src, 1, src_rep_stride),
            local(name, "work", work),
            bool(cal_index),
            extent(name, count, mask, repeat_times),
        )

    instruction.__name__ = instruction.__qualname__ = name
    return instruction


def _of_groups(name: str, has_index: bool = False) -> Callable[..., None]:
    def instruction(
        dst: LocalTensor,
        src: LocalTensor,
        mask: Mask,
        repeat_times: int,
        dst_rep_stride: int = 1,
        src_blk_stride: int = 1,
        src_rep_stride: int = 8,
        order: ReduceOrder | None = None,
    ) -> None:
        """`dst_rep_stride` counts all the results of one repeat as 1."""
        if order is None:
            order = ReduceOrder.ORDER_VALUE_INDEX if has_index else ReduceOrder.ORDER_ONLY_VALUE
        elif not has_index:
            raise TypeError(f"{name}: there is no index to order, but got order")
        core(name).reduce_groups(
            name,
            local(name, "dst", dst),
            integer(name, "dst_rep_stride", dst_rep_stride),
            strided(name, "src", src, src_blk_stride, src_rep_stride),
            instance(name, "order", order, ReduceOrder).name,
            extent(name, None, mask, repeat_times),
        )

    instruction.__name__ = instruction.__qualname__ = name
    return instruction


reduce_sum = _of_everything("reduce_sum")
reduce_max = _of_everything("reduce_max")
reduce_min = _of_everything("reduce_min")
whole_reduce_sum = _of_groups("whole_reduce_sum")
whole_reduce_max = _of_groups("whole_reduce_max", has_index=True)
whole_reduce_min = _of_groups("whole_reduce_min", has_index=True)
block_reduce_sum = _of_groups("block_reduce_sum")
block_reduce_max = _of_groups("block_reduce_max")
block_reduce_min = _of_groups("block_reduce_min")
pair_reduce_sum = _of_groups("pair_reduce_sum")
