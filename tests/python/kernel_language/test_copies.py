import asc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import at, drain, launch, on_chip, scratch

SMALL = st.integers(0, 3)


@given(st.integers(1, 4), st.integers(1, 3), SMALL, SMALL, st.sampled_from(["in", "out", "across"]))
def test_bursts(count, length, src_gap, dst_gap, direction):
    source, target = torch.arange(256, dtype=torch.int32), torch.full((256,), -1, dtype=torch.int32)
    params = asc.DataCopyParams(count, length, src_gap, dst_gap)

    def kernel(src, dst):
        tile, other = scratch(256, asc.int32), scratch(256, asc.int32)
        asc.data_copy(tile, at(src), 256)
        asc.data_copy(other, at(dst), 256)
        drain()
        if direction == "out":
            return asc.data_copy(at(dst), tile, params)
        asc.data_copy(other, at(src) if direction == "in" else tile, params=params)
        drain()
        asc.data_copy(at(dst), other, 256)

    expected = target.clone().view(-1, 8)
    for burst in range(count):
        to, start = burst * (length + dst_gap), burst * (length + src_gap)
        expected[to : to + length] = source.view(-1, 8)[start : start + length]
    launch(kernel, source, target)
    assert torch.equal(target, expected.flatten())


@given(st.integers(1, 4), st.integers(1, 40), SMALL, SMALL, SMALL, st.integers(1, 16))
def test_padded_copy_in(count, length, src_gap, dst_gap, left, right):
    source = torch.arange(200).half()
    filled = -(-(left + length + right) // 16) * 16
    expected = torch.zeros(count, filled + 16 * dst_gap).half()
    for burst in range(count):
        expected[burst, :filled] = -2
        expected[burst, left : left + length] = source[burst * (length + src_gap) :][:length]

    def kernel(src):
        asc.duplicate(tile := scratch(expected.numel(), asc.half), 0, expected.numel())
        drain()
        params = asc.DataCopyExtParams(count, 2 * length, 2 * src_gap, dst_gap, 0)
        asc.data_copy_pad(tile, at(src), params, asc.DataCopyPadExtParams(True, left, right, -2))
        assert tile.tolist() == expected.flatten().tolist()

    launch(kernel, source)


def test_padded_copy_out_writes_only_its_bytes():
    def kernel(dst):
        asc.create_vec_index(tile := scratch(64, asc.int32), 100, 64)
        drain()
        asc.data_copy_pad(at(dst + 1), tile, asc.DataCopyExtParams(2, 12, 1, 4))

    launch(kernel, out := torch.zeros(9, dtype=torch.int32))
    assert out.tolist() == [0, 100, 101, 102, 0, 116, 117, 118, 0]


def test_a_count_is_cut_to_whole_blocks(checks):
    checks("off")
    out, _ = on_chip(lambda dst, src: asc.data_copy(dst, src, 15), torch.zeros(16), torch.ones(16))
    assert out.tolist() == [1] * 8 + [0] * 8


def test_a_bound_queue_passes_data_straight_through():
    def kernel(src, dst):
        tiles = asc.TQueBind(asc.TPosition.VECIN, asc.TPosition.VECOUT, 1)
        asc.TPipe().init_buffer(tiles, 1, 32)
        for start in range(0, 32, 8):
            asc.data_copy(tile := tiles.alloc_tensor(src.dtype), at(src)[start], 8)
            tiles.enque(tile)
            asc.data_copy(at(dst)[start], tile := tiles.deque(src.dtype), 8)
            tiles.free_tensor(tile)

    launch(kernel, source := torch.randn(32), target := torch.zeros(32))
    assert torch.equal(source, target)


def test_placed_tensors_overlap_as_their_addresses_say():
    def kernel():
        whole = asc.LocalTensor(asc.int32, asc.TPosition.VECCALC, 64, 16)
        asc.create_vec_index(whole, 0, 16)
        half = asc.LocalTensor(asc.int32, asc.TPosition.VECIN, whole[8:].get_phy_addr(), 8)
        assert half.tolist() == list(range(8, 16))
        asc.TPipe().init_buffer(buffer := asc.TBuf(), 128)
        assert buffer.get_with_offset(2, 96, asc.int32).tolist() == [8, 9]

    launch(kernel)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("mode", "fold"),
    [
        (asc.set_atomic_add, torch.sum),
        (asc.set_atomic_max, torch.amax),
        (asc.set_atomic_min, torch.amin),
    ],
)
def test_atomic_copies(dtype, mode, fold):
    def kernel(rows):
        asc.data_copy(
            tile := scratch(32, rows.dtype), at(rows + 32 * (asc.get_block_idx() + 1)), 32
        )
        drain()
        mode(rows.dtype)
        asc.data_copy(at(rows), tile, 32)
        asc.set_atomic_none()

    values = torch.randint(-20, 20, (5, 32))
    launch(kernel, rows := values.to(dtype), blocks=4)
    assert torch.equal(rows[0].long(), fold(values, 0))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: asc.data_copy(at(x), at(x), 8), "no pipe copies from global memory to global"),
        (
            lambda x: asc.data_copy(scratch(16, asc.half), at(x), 8),
            "must be float16, but got float32",
        ),
        (
            lambda x: asc.data_copy(scratch(), at(x), asc.DataCopyParams(4096, 1)),
            "block_count must",
        ),
        (
            lambda x: asc.data_copy_pad(scratch(), at(x), asc.DataCopyExtParams(1, 3)),
            "block_len must",
        ),
        (
            lambda x: asc.data_copy_pad(
                scratch(), at(x), asc.DataCopyExtParams(1, 4), asc.DataCopyPadExtParams(True, 9)
            ),
            "left_padding must be from 0 to 8, but got 9",
        ),
        (lambda x: scratch(position=asc.TPosition.A1).get_value(0), "but is in L1"),
    ],
)
def test_refuses(kernel, message):
    with pytest.raises(RuntimeError, match=message):
        launch(kernel, torch.zeros(64))
