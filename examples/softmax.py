"""Softmax over the rows of a float32 matrix. The scalar unit reads each row's maximum and sum, and
no queue covers that, so the kernel waits for flags of its own."""

import asc
import asc.lib.runtime as rt
import torch

BLOCKS = 8
FLOAT_BYTES = 4


@asc.jit
def first_value(pipe: asc.TPipe, tensor: asc.LocalTensor) -> float:
    """Element 0, once the vector unit has written it."""
    event_id = pipe.fetch_event_id(asc.HardEvent.V_S)
    asc.set_flag(asc.HardEvent.V_S, event_id)
    asc.wait_flag(asc.HardEvent.V_S, event_id)
    return tensor.get_value(0)


@asc.jit
def softmax_kernel(x: asc.GlobalAddress, y: asc.GlobalAddress, rows: int, width: int) -> None:
    x_global, y_global = asc.GlobalTensor(), asc.GlobalTensor()
    x_global.set_global_buffer(x, rows * width)
    y_global.set_global_buffer(y, rows * width)

    pipe = asc.TPipe()
    inputs, outputs = asc.TQue(asc.TPosition.VECIN, 1), asc.TQue(asc.TPosition.VECOUT, 1)
    scratch = asc.TBuf(asc.TPosition.VECCALC)
    pipe.init_buffer(inputs, 2, width * FLOAT_BYTES)
    pipe.init_buffer(outputs, 2, width * FLOAT_BYTES)
    # A reduction needs one element of work space for each 64 that it reads.
    pipe.init_buffer(scratch, asc.ceildiv(width, 64) * FLOAT_BYTES)
    work = scratch.get(asc.float32)
    one_row = asc.DataCopyExtParams(1, width * FLOAT_BYTES)

    for row in range(asc.get_block_idx(), rows, asc.get_block_num()):
        scores = inputs.alloc_tensor(asc.float32)
        asc.data_copy_pad(scores, x_global[row * width :], one_row)
        inputs.en_que(scores)

        scores = inputs.de_que(asc.float32)
        weights = outputs.alloc_tensor(asc.float32)
        asc.reduce_max(work, scores, work, width)
        asc.adds(weights, scores, -first_value(pipe, work), width)
        inputs.free_tensor(scores)
        asc.exp(weights, weights, width)
        asc.reduce_sum(work, weights, work, width)
        asc.muls(weights, weights, 1 / first_value(pipe, work), width)
        outputs.en_que(weights)

        weights = outputs.de_que(asc.float32)
        asc.data_copy_pad(y_global[row * width :], weights, one_row)
        outputs.free_tensor(weights)


def softmax(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    softmax_kernel[BLOCKS, rt.current_stream()](x, y, *x.shape)
    return y


if __name__ == "__main__":
    x = torch.randn(100, 1001, device="npu")
    print("largest error:", (softmax(x) - x.softmax(-1)).abs().max().item())
