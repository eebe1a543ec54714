import dataclasses
import inspect
import io
import pdb
import threading
import typing

import asc
import asc.lib.runtime as rt
import numpy as np
import pytest
import torch
import torch_npu
from asc.runtime import config
from kernel_helpers import at, drain, launch, queue, scratch, to_fractals


@asc.jit
def number_blocks(out, first=0):
    at(out).set_value(asc.get_block_idx(), first + asc.get_block_idx() * asc.get_block_num())


@pytest.mark.parametrize("backend", list(config.Backend))
def test_launches_on_npu_and_cpu_tensors(backend):
    config.set_platform(backend)
    out = torch.zeros(3, dtype=torch.int32, device="npu" if backend.name == "NPU" else "cpu")
    number_blocks[3, rt.current_stream()](out, first=5)
    rt.synchronize()
    assert out.tolist() == [5, 8, 11]


def test_takes_numpy_arrays_and_views():
    number_blocks[2](array := np.zeros(2, np.int16), 1)
    number_blocks[2]((whole := torch.zeros(5, device="npu"))[2:], 1)
    assert (array.tolist(), whole.tolist()) == ([1, 3], [0, 0, 1, 3, 0])


def test_addresses_count_elements():
    def kernel(x):
        tensor = at(3 + x + 2 - 1)
        tensor.set_value(0, -1)
        at(tensor.get_phy_addr(1)).reinterpret_cast(asc.uint8).set_value(1, 1)
        assert (tensor.dtype, tensor.get_size(), tensor[1:2].get_size()) == (asc.int16, 2, 1)

    launch(kernel, x := torch.zeros(6, dtype=torch.int16))
    assert x.tolist() == [0, 0, 0, 0, -1, 256]


def test_uint64_keeps_its_top_bit():
    def kernel(x):
        at(x).set_value(0, 2**64 - 2)
        assert at(x).get_value(0) == 2**64 - 2

    launch(kernel, x := torch.zeros(1, dtype=torch.uint64))
    assert x.item() == 2**64 - 2


def test_integers_keep_ceildiv_through_arithmetic():
    seen = []

    def kernel(n):
        values = [n, 1 + n * 2, 30 // n, -n, asc.get_block_num() << 3, *asc.range(5, 6)]
        seen.extend(value.ceildiv(4) for value in values)
        assert (n / 2, n + 0.5) == (3.5, 7.5)

    launch(kernel, 7)
    assert seen == [2, 4, 1, -1, 2, 2]


def test_each_block_has_its_own_copy_of_a_structure():
    class Shape(typing.NamedTuple):
        rows: int

    @dataclasses.dataclass
    class Plan:
        tiling: asc.adv.TCubeTiling
        shape: Shape
        out: torch.Tensor

    def kernel(plan):
        plan.tiling.m += plan.shape.rows.ceildiv(2)
        at(plan.out).set_value(asc.get_block_idx(), plan.tiling.m)

    plan = Plan(asc.adv.TCubeTiling(m=10), Shape(3), torch.zeros(3))
    launch(kernel, plan, blocks=3)
    assert (plan.out.tolist(), plan.tiling.m) == ([12, 12, 12], 10)


def test_methods_can_be_helpers():
    class Worker:
        offset = 4

        @asc.jit
        def value(self, scale):
            return scale * self.offset

    launch(lambda x: at(x).set_value(0, Worker().value(2)), x := torch.zeros(1))
    assert x.item() == 8


def test_properties_are_the_chips(ascend950):
    names = (asc.TOTAL_UB_SIZE, asc.TOTAL_L1_SIZE, asc.TOTAL_L0A_SIZE, asc.TOTAL_L0C_SIZE)
    assert [asc.property(name) // 1024 for name in names] == [256, 512, 64, 256]


def test_a_barrier_orders_the_blocks():
    def kernel(x):
        tensor, me = at(x), asc.get_block_idx()
        for _ in range(3):
            neighbour = tensor.get_value((me + 1) % asc.get_block_num())
            asc.sync_all()
            tensor.set_value(me, neighbour)
            asc.sync_all()

    for blocks in (1, 2, 40):
        launch(kernel, x := torch.arange(blocks), blocks=blocks)
        assert torch.equal(x, torch.arange(blocks).roll(-3))


@pytest.mark.parametrize("barriers", [0, 1])
def test_a_traceback_ends_on_the_kernels_line(barriers):
    def kernel():
        for _ in range(barriers):
            asc.sync_all()
        asc.duplicate(scratch(), 0, 8 - 9 * (asc.get_block_idx() == 2))

    threads = threading.active_count()
    with pytest.raises(RuntimeError, match="duplicate: count must be from 0 to") as raised:
        launch(kernel, blocks=4)
    assert "asc.duplicate(" in str(raised.traceback[-1].statement)
    assert raised.value.__notes__ == ["In block 2 of kernel kernel."]
    assert threading.active_count() == threads


def test_pdb_stops_in_a_block_and_shows_its_tensors():
    def kernel():
        tile = scratch(16)
        asc.duplicate(tile, asc.get_block_idx(), 16)
        asc.sync_all()

    line = inspect.getsourcelines(kernel)[1] + 3
    commands = f"break {__file__}:{line}, asc.get_block_idx() == 2\ncont\np tile\nclear 1\ncont\n"
    debugger = pdb.Pdb(
        stdin=io.StringIO(commands), stdout=(out := io.StringIO()), nosigint=True, readrc=False
    )
    debugger.runcall(launch, kernel, blocks=3)
    assert f"({line})kernel()" in out.getvalue()
    assert "LocalTensor(float32[16]: 2.0, 2.0," in out.getvalue()


def test_threads_launch_side_by_side():
    def kernel(x):
        for _ in range(20):
            asc.sync_all()
            at(x).set_value(asc.get_block_idx(), at(x).get_value(asc.get_block_idx()) + 1)

    tensors = torch.zeros(4, 3)
    threads = [threading.Thread(target=asc.jit(kernel)[3], args=(row,)) for row in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tensors.eq(20).all()


def test_a_tensor_dies_with_its_block():
    kept = []
    launch(lambda x: kept.extend([at(x), scratch()]), torch.zeros(8))
    assert kept[0].tolist() == []
    for tensor in kept:
        with pytest.raises(RuntimeError, match="must be a tensor of this block"):
            launch(lambda tensor=tensor: tensor.set_value(0, 1))
        with pytest.raises(RuntimeError, match="only in a running kernel"):
            tensor.get_value(0)


@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 16), (torch.int8, 32)])
def test_an_nz_tensor_arrives_in_fractals(dtype, width):
    matrix = torch.randint(1, 100, (20, 40)).to(dtype)
    seen = []

    def kernel(x):
        seen.extend(at(x).tolist())
        at(x).set_value(32 * width + 2 * width + 3, -1)

    launch(kernel, tagged := torch_npu.npu_format_cast(matrix.npu(), 29))
    assert seen == to_fractals(matrix, width).flatten().tolist()
    matrix[2, width + 3] = -1
    assert torch.equal(tagged.cpu(), matrix)
    with pytest.raises(NotImplementedError, match="a view of one in FRACTAL_NZ"):
        launch(kernel, tagged[1:])


def test_a_pipe_can_be_reset_and_counts_its_event_ids():
    def kernel():
        pipe, tiles, event = asc.TPipe(), asc.TQue(asc.TPosition.VECIN, 1), asc.HardEvent.V_S
        for _ in range(2):
            pipe.init_buffer(tiles, 1, asc.property(asc.TOTAL_UB_SIZE))
            assert [pipe.alloc_event_id(event), pipe.alloc_event_id(event)] == [0, 1]
            pipe.release_event_id(event, 0)
            assert pipe.fetch_event_id(event) == 0
            pipe.reset()

    launch(kernel)


def test_a_queue_is_first_in_first_out():
    def kernel():
        tiles = queue(asc.TPosition.VECCALC, depth=2, buffers=2)
        for value in (1, 2):
            assert tiles.vacant_in_que() and tiles.has_idle_buffer()
            asc.duplicate(tile := tiles.alloc_tensor(asc.int32), value, 8)
            tiles.en_que(tile)
        assert not tiles.vacant_in_que() and tiles.get_tensor_count_in_que() == 2
        drain()
        for value in (1, 2):
            tile = tiles.de_que(asc.int32)
            assert tile.get_value(0) == value
            tiles.free_tensor(tile)
        assert not tiles.has_tensor_in_que()

    launch(kernel)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: number_blocks(torch.zeros(1)), RuntimeError, r"write number_blocks\[blocks"),
        (lambda: number_blocks[0], ValueError, "blocks must be from 1 to 65535, but got 0"),
        (lambda: number_blocks[1.5], TypeError, "blocks must be an integer, but got float"),
        (lambda: number_blocks[1, "a"], TypeError, "stream must be a Stream, but got str"),
        (lambda: number_blocks[1](), TypeError, "number_blocks: missing .* 'out'"),
        (lambda: number_blocks[1](torch.zeros(1).double()), TypeError, "out must .* got float64"),
        (lambda: number_blocks[1](torch.zeros(1, device="meta")), TypeError, "one on meta"),
        (lambda: number_blocks[1](3), TypeError, "buffer must be a GlobalAddress, but got Int"),
        (lambda: launch(lambda: number_blocks[1](0)), RuntimeError, "from a running kernel"),
        (lambda: launch(lambda: 1), TypeError, "must return None"),
        (lambda: launch(lambda: asc.GlobalTensor().get_value(0)), RuntimeError, "has no memory"),
        (lambda: launch(lambda: asc.TBuf().get(asc.half)), RuntimeError, "init_buffer on it"),
        (lambda: launch(lambda: asc.set_flag(asc.HardEvent.V_S, 8)), RuntimeError, "from 0 to 7"),
        (lambda: asc.jit(fast=True), NotImplementedError, "the option fast"),
        (lambda: config.set_platform("GPU"), ValueError, "Model or NPU, but got 'GPU'"),
        (asc.get_block_idx, RuntimeError, "only in a running kernel"),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        call()
