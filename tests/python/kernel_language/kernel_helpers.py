import asc
import torch

GM, ND, NZ = asc.TPosition.GM, asc.CubeFormat.ND, asc.CubeFormat.NZ


def at(address, size=None):
    tensor = asc.GlobalTensor()
    tensor.set_global_buffer(address, size)
    return tensor


def drain():
    asc.pipe_barrier(asc.PipeID.PIPE_ALL)


def scratch(count=64, dtype=asc.float32, position=asc.TPosition.VECCALC):
    buffer = asc.TBuf(position)
    asc.TPipe().init_buffer(buffer, count * dtype.sizeof())
    return buffer.get(dtype)


def queue(position=asc.TPosition.VECIN, depth=1, buffers=1):
    made = asc.TQue(position, depth)
    asc.TPipe().init_buffer(made, buffers, 256)
    return made


def launch(body, *arguments, blocks=1):
    asc.jit(body)[blocks](*arguments)


def on_chip(body, *tensors):
    """Calls `body` on copies of the tensors in the unified buffer, and returns what they become."""

    def kernel(*addresses):
        sizes = [at(address).get_size() for address in addresses]
        tiles = [scratch(size, a.dtype) for size, a in zip(sizes, addresses, strict=True)]
        whole = [
            asc.DataCopyExtParams(1, size * a.dtype.sizeof())
            for size, a in zip(sizes, addresses, strict=True)
        ]
        for tile, address, params in zip(tiles, addresses, whole, strict=True):
            asc.data_copy_pad(tile, at(address), params)
        drain()
        body(*tiles)
        drain()
        for tile, address, params in zip(tiles, addresses, whole, strict=True):
            asc.data_copy_pad(at(address), tile, params)

    copies = [tensor.clone() for tensor in tensors]
    launch(kernel, *copies)
    return copies


def to_fractals(matrix, width):
    """NZ, element by element from its definition."""
    rows, columns = matrix.shape
    stored = matrix.new_zeros(-(-columns // width), -(-rows // 16) * 16, width)
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    stored[column // width, row, column % width] = matrix
    return stored
