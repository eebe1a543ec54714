"""Adds two vectors of any length. With two buffers in each queue, a chip copies one tile in while
it adds the one before."""

import asc
import asc.lib.runtime as rt
import torch

BLOCKS = 8
BUFFERS = 2
TILE = 2048


@asc.jit
def load(queue: asc.TQue, source: asc.GlobalTensor, count: int) -> None:
    tile = queue.alloc_tensor(source.dtype)
    asc.data_copy_pad(tile, source, asc.DataCopyExtParams(1, count * source.dtype.sizeof()))
    queue.en_que(tile)


@asc.jit
def add_kernel(x: asc.GlobalAddress, y: asc.GlobalAddress, z: asc.GlobalAddress, size: int) -> None:
    x_global, y_global, z_global = asc.GlobalTensor(), asc.GlobalTensor(), asc.GlobalTensor()
    x_global.set_global_buffer(x, size)
    y_global.set_global_buffer(y, size)
    z_global.set_global_buffer(z, size)

    pipe = asc.TPipe()
    x_queue = asc.TQue(asc.TPosition.VECIN, BUFFERS)
    y_queue = asc.TQue(asc.TPosition.VECIN, BUFFERS)
    z_queue = asc.TQue(asc.TPosition.VECOUT, BUFFERS)
    for queue in (x_queue, y_queue, z_queue):
        pipe.init_buffer(queue, BUFFERS, TILE * z.dtype.sizeof())

    for start in range(asc.get_block_idx() * TILE, size, asc.get_block_num() * TILE):
        count = min(TILE, size - start)
        load(x_queue, x_global[start:], count)
        load(y_queue, y_global[start:], count)

        x_tile, y_tile = x_queue.de_que(x.dtype), y_queue.de_que(y.dtype)
        z_tile = z_queue.alloc_tensor(z.dtype)
        asc.add(z_tile, x_tile, y_tile, count)
        z_queue.en_que(z_tile)
        x_queue.free_tensor(x_tile)
        y_queue.free_tensor(y_tile)

        z_tile = z_queue.de_que(z.dtype)
        exactly = asc.DataCopyExtParams(1, count * z.dtype.sizeof())
        asc.data_copy_pad(z_global[start:], z_tile, exactly)
        z_queue.free_tensor(z_tile)


def vector_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    z = torch.empty_like(x)
    add_kernel[BLOCKS, rt.current_stream()](x, y, z, x.numel())
    return z


if __name__ == "__main__":
    x, y = torch.rand(2, 100_003, device="npu")
    print("largest error:", (vector_add(x, y) - (x + y)).abs().max().item())
