import itertools

import asc
import asc.lib.host as host
import pytest
import torch
import torch_npu
from asc.adv import MatmulType, TCubeTiling
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_helpers import GM, ND, NZ, at, drain, launch, scratch, to_fractals

DT = host.DataType
SIXTEENS = st.integers(1, 48).map(lambda count: 16 * count)


def one_core(m, n, k, **fields):
    return TCubeTiling(1, m, n, k, k, m, n, k, 32, 16, 32, **fields)


def prepared(a, b, c, tiling, bias=None, formats=(ND, ND, ND), flips=(False, False), position=GM):
    product = asc.adv.Matmul(
        MatmulType(GM, formats[0], a.dtype, flips[0]),
        MatmulType(GM, formats[1], b.dtype, flips[1]),
        MatmulType(position, formats[2], c.dtype),
        bias and MatmulType(GM, ND, bias.dtype),
    )
    asc.adv.register_matmul(asc.TPipe(), c, product, tiling)
    product.set_tensor_a(at(a), flips[0])
    product.set_tensor_b(at(b), flips[1])
    if bias:
        product.set_bias(at(bias))
    return product


def integers(m, n, k, dtype=torch.int8, limit=8):
    a, b = torch.randint(-limit, limit, (m, k)), torch.randint(-limit, limit, (k, n))
    return a.to(dtype), b.to(dtype), (a.double() @ b.double()).long()


def packed(scales, offsets=0):
    """Bit 46 is set as npu_trans_quant_param sets it. The bits below the 19 must not matter."""
    return scales.view(torch.int32).long() & 0xFFFFFFFF | (offsets & 0x1FF) << 37 | 1 << 46


def truncated(scales):
    return (scales.view(torch.int32) & -0x2000).view(torch.float32)


def search(
    m, n, k, dtype=DT.DT_FLOAT16, out=DT.DT_FLOAT, cores=20, kind=host.MultiCoreMatmulTiling
):
    tiler = kind(host.get_ascendc_platform())
    tiler.set_a_type(GM, ND, dtype)
    tiler.set_b_type(GM, ND, dtype)
    tiler.set_c_type(GM, ND, out)
    tiler.set_shape(m, n, k)
    if kind is host.MultiCoreMatmulTiling:
        tiler.set_dim(cores)
    return tiler


def tiling_of(tiler):
    tiling = TCubeTiling()
    assert tiler.get_tiling(tiling) == 0
    return tiling


@pytest.mark.parametrize("out", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats_with_bias(dtype, out, tier):
    a, b, bias = torch.randn(37, 70).to(dtype), torch.randn(70, 45).to(dtype), torch.randn(45)

    def kernel(a, b, c, bias):
        prepared(a, b, c, one_core(37, 45, 70, is_bias=1), bias).iterate_all(at(c))

    launch(kernel, a, b, c := torch.zeros(37, 45, dtype=out), bias)
    expected = a.double() @ b.double() + bias
    torch.testing.assert_close(c.double(), expected, rtol=torch.finfo(out).eps / 2, atol=3e-5)


@pytest.mark.parametrize(
    ("dtype", "out"),
    [(torch.int8, torch.int32), (torch.float16, torch.float32), (torch.float32, torch.float32)],
)
@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_formats_transposes_and_tails(dtype, out, flips):
    m, n, k = 37, 45, 70
    a, b, expected = integers(m, n, k, dtype)
    for *formats, whole in itertools.product([ND, NZ], [ND, NZ], [ND, NZ], [False, True]):

        def kernel(a, b, c, formats, whole):
            product = prepared(a, b, c, one_core(m, n, k), formats=formats, flips=flips)
            if whole:
                return product.iterate_all(at(c))
            while product.iterate():
                product.get_tensor_c(at(c))

        stored = [x.T.contiguous() if flip else x for x, flip in zip((a, b), flips, strict=True)]
        stored.append(expected.to(out))
        widths = (32 // dtype.itemsize, 32 // dtype.itemsize, 16)
        left, right, result = (
            to_fractals(x, width) if layout is NZ else x
            for x, layout, width in zip(stored, formats, widths, strict=True)
        )
        launch(kernel, left, right, c := torch.zeros_like(result), formats, whole)
        assert torch.equal(c, result), (formats, whole)


@pytest.mark.parametrize("order", [0, 1])
def test_base_tiles_come_in_order_and_densely(order):
    a, b, expected = integers(40, 24, 16)
    corners = (
        [(0, 0), (32, 0), (0, 16), (32, 16)] if order == 0 else [(0, 0), (0, 16), (32, 0), (32, 16)]
    )

    def kernel(a, b, c):
        tiling = one_core(40, 24, 16, iterate_order=order)
        product = prepared(a, b, c, tiling, position=asc.TPosition.VECIN)
        for row, column in corners:
            assert product.iterate()
            product.get_tensor_c(tile := scratch(512, asc.int32), 0, True)
            wanted = expected[row : row + 32, column : column + 16].flatten().tolist()
            assert tile[: len(wanted)].tolist() == wanted
        assert not product.iterate()

    launch(kernel, a, b, torch.zeros(1, dtype=torch.int32))


def test_operands_on_the_chip_and_partial_sums():
    a, b, expected = integers(16, 16, 64, torch.float16)

    def kernel(a, b, c):
        local = MatmulType(asc.TPosition.VECOUT, ND, asc.half)
        product = asc.adv.Matmul(local, MatmulType(GM, ND, asc.half), MatmulType(GM, ND, c.dtype))
        asc.adv.register_matmul(asc.TPipe(), c, product)
        product.init(one_core(16, 16, 64))
        product.set_tail(tail_k=32)
        asc.data_copy(tile := scratch(1024, asc.half), at(a), 1024)
        drain()
        for start in (0, 32):
            product.set_tensor_a(tile[start:])
            product.set_tensor_b(at(b + 16 * start))
            product.iterate(en_partial_sum=start > 0)
        product.get_tensor_c(at(c))

    launch(kernel, a, b, c := torch.zeros(16, 16))
    assert torch.equal(c.long(), expected)


def test_bias_can_be_dropped_and_c_can_be_wider():
    a, b, expected = integers(5, 7, 9)
    bias = torch.arange(7, dtype=torch.int32)

    def kernel(a, b, c, bias):
        product = prepared(a, b, c, one_core(5, 7, 9, is_bias=1), bias)
        product.set_org_shape(5, 7, 9, 9, 14)
        product.iterate_all(at(c))
        product.disable_bias()
        product.iterate_all(at(c + 7))

    launch(kernel, a, b, c := torch.zeros(5, 14, dtype=torch.int32), bias)
    assert torch.equal(c, torch.cat([expected + bias, expected], 1))


@pytest.mark.parametrize("out", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("per_channel", [False, True])
def test_dequantisation_is_exact(out, per_channel, tier):
    a, b, sums = integers(33, 50, 300, limit=128)
    scales, offsets = torch.randn(50) / 500, torch.randint(-200, 200, (50,))
    if not per_channel:
        scales, offsets = scales[:1], offsets[:1]
    words = packed(scales, offsets)

    def kernel(a, b, c, vector):
        product = prepared(a, b, c, one_core(33, 50, 300))
        if per_channel:
            product.set_quant_vector(at(vector))
        else:
            product.set_quant_scalar(at(vector).get_value(0))
        while product.iterate():
            product.get_tensor_c(at(c))

    launch(kernel, a, b, c := torch.zeros(33, 50, dtype=out), words)
    expected = (sums.double() * truncated(scales).double()).float()
    if out is torch.int8:
        expected = (expected.round().clamp(-256, 255) + offsets).clamp(-128, 127)
    assert torch.equal(c, expected.to(out))


def shared_product(a, b, c, words, tiling, handles_tails):
    """A core for each share of m, n and k. Shares of k are added atomically."""
    across, deep = tiling.n.ceildiv(tiling.single_core_n), tiling.k_a.ceildiv(tiling.single_core_k)
    me = asc.get_block_idx()
    top = me // deep // across * tiling.single_core_m
    left, front = me // deep % across * tiling.single_core_n, me % deep * tiling.single_core_k
    product = prepared(a + top * tiling.k_a + front, b + front * tiling.n + left, c, tiling)
    if handles_tails:
        product.set_tail(
            min(tiling.single_core_m, tiling.m - top), min(tiling.single_core_n, tiling.n - left)
        )
    if words:
        product.set_quant_vector(at(words + left))
    product.iterate_all(at(c + top * tiling.n + left), en_atomic=deep > 1)


@settings(max_examples=60)
@given(*[SIXTEENS | st.integers(1, 300)] * 3, st.integers(1, 48))
def test_a_kernel_without_tails_is_right_for_any_sizes(m, n, k, cores):
    a, b, sums = integers(m, n, k)
    scales = torch.randn(n)
    tiling = tiling_of(search(m, n, k, DT.DT_INT8, DT.DT_FLOAT16, cores))
    c = torch.zeros(m, n, dtype=torch.float16, device="npu")
    arguments = a.npu(), b.npu(), c, packed(scales).npu(), tiling, False
    launch(shared_product, *arguments, blocks=tiling.used_core_num)
    assert torch.equal(c.cpu(), (sums.double() * truncated(scales).double()).float().half())


def test_takes_the_words_of_npu_trans_quant_param():
    a, b, sums = integers(16, 48, 32)
    scales, offsets = torch.rand(48) / 8, torch.randint(-50, 50, (48,)).float()
    words = torch_npu.npu_trans_quant_param(scales.npu(), offsets.npu())
    c = torch.zeros(16, 48, dtype=torch.int8)
    launch(shared_product, a, b, c, words, one_core(16, 48, 32), False)
    assert torch.equal(c, ((sums * truncated(scales)).round() + offsets).clamp(-128, 127).char())


def test_split_k_adds_atomically():
    a, b, expected = integers(16, 32, 4096)
    (tiler := search(16, 32, 4096, DT.DT_INT8, DT.DT_INT32)).enable_multi_core_split_k(True)
    tiling, c = tiling_of(tiler), torch.ones(16, 32, dtype=torch.int32)
    assert tiling.single_core_k == 256
    launch(shared_product, a, b, c, None, tiling, False, blocks=tiling.used_core_num)
    assert torch.equal(c, expected + 1)


def test_fixed_sizes_may_leave_tails():
    a, b, expected = integers(100, 1100, 50, torch.bfloat16)
    tiler = search(100, 1100, 50, DT.DT_BF16)
    tiler.set_single_shape(64, 600)
    tiler.set_fix_split(32, 48, 16)
    tiling, c = tiling_of(tiler), torch.zeros(100, 1100)
    assert (tiling.used_core_num, tiling.base_m, tiling.base_n, tiling.base_k) == (4, 32, 48, 16)
    launch(shared_product, a, b, c, None, tiling, True, blocks=4)
    assert torch.equal(c.long(), expected)


@settings(max_examples=200)
@given(
    *[st.integers(1, 512).map(lambda count: 16 * count)] * 3,
    st.integers(1, 48),
    st.sampled_from([(DT.DT_INT8, 1), (DT.DT_BF16, 2), (DT.DT_FLOAT, 4)]),
)
def test_a_tiling_divides_and_fits(m, n, k, cores, operand):
    dtype, size = operand
    t = tiling_of(search(m, n, k, dtype, cores=cores))
    assert (t.m, t.n, t.k_a, t.k_b, t.single_core_k) == (m, n, k, k, k)
    assert m % t.single_core_m == n % t.single_core_n == 0
    assert t.single_core_m % t.base_m == t.single_core_n % t.base_n == 0
    assert t.base_m % 16 == t.base_n % 16 == t.base_k % 16 == t.base_k * size % 32 == 0
    assert t.used_core_num == (m // t.single_core_m) * (n // t.single_core_n) <= cores
    a_tile, b_tile = t.base_m * t.base_k * size, t.base_n * t.base_k * size
    assert 0 < t.db_l0a * a_tile <= asc.property(asc.TOTAL_L0A_SIZE)
    assert 0 < t.db_l0b * b_tile <= asc.property(asc.TOTAL_L0B_SIZE)
    assert 0 < t.db_l0c * t.base_m * t.base_n * 4 <= asc.property(asc.TOTAL_L0C_SIZE)
    assert t.depth_a1 >= t.step_m * t.step_k_a and t.depth_b1 >= t.step_n * t.step_k_b
    assert 0 < t.depth_a1 * a_tile + t.depth_b1 * b_tile <= asc.property(asc.TOTAL_L1_SIZE)


@given(SIXTEENS, SIXTEENS, st.integers(1, 48))
def test_the_share_has_the_least_traffic(m, n, cores):
    # At this depth both operands fit L1, so each is read once.
    def traffic(rows, columns):
        return 2 * 64 * (rows + columns) + 4 * rows * columns

    tiling = tiling_of(search(m, n, 64, cores=cores))
    assert traffic(tiling.single_core_m, tiling.single_core_n) == min(
        traffic(rows, columns)
        for rows in range(16, m + 1, 16)
        for columns in range(16, n + 1, 16)
        if m % rows == n % columns == 0 and (m // rows) * (n // columns) <= cores
    )


def test_the_single_core_form_keeps_the_small_operand_in_l1():
    t = tiling_of(search(8192, 128, 1024, kind=host.MatmulApiTiling))
    assert (t.used_core_num, t.single_core_m) == (1, 8192)
    assert (t.step_n * t.base_n, t.step_k_b * t.base_k) == (128, 1024)


def test_buffer_space_and_traversal_bind_the_search():
    tiler = search(512, 512, 512, cores=1)
    tiler.set_c_type(host.TPosition.VECIN, ND, DT.DT_FLOAT)
    tiler.set_traverse(host.MatrixTraverse.FIRSTN)
    tiler.set_buffer_space(32768, -1, 4096)
    t = tiling_of(tiler)
    assert (t.base_m * t.base_n, t.iterate_order) == (1024, 1) and t.share_l1_size <= 32768
    tiler.set_buffer_space(l0c_size=512)
    with pytest.warns(RuntimeWarning, match="no tiling of 512x512x512 fits"):
        assert tiler.get_tiling(t) == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiling_of(search(0, 16, 16)), "must be from 1 to"),
        (lambda: tiling_of(search(16, 16, 16, cores=0)), "number of cores must be from 1"),
        (lambda: tiling_of(search(16, 16, 16, out=DT.DT_INT32)), "c must be .* but got int32"),
        (lambda: tiling_of(host.MatmulApiTiling()), "set_a_type must come first"),
    ],
)
def test_the_search_refuses(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, a, c: p.iterate_all(at(c)), "int8 into float16 needs set_quant_vector"),
        (lambda p, a, c: p.iterate_all(at(a)), "c must be float16, but got int8"),
        (lambda p, a, c: p.get_tensor_c(at(c)), "iterate must come first"),
        (lambda p, a, c: p.iterate(True), "en_partial_sum needs"),
        (lambda p, a, c: p.set_tensor_a(at(a), True), "only if its MatmulType has is_trans"),
        (lambda p, a, c: p.set_tensor_b(scratch(256, asc.int8)), "b must be in global memory"),
        (lambda p, a, c: p.set_bias(at(c)), "tiling.is_bias must be 1"),
        (lambda p, a, c: p.set_quant_vector(at(c)), "must be int64 or uint64, but got float16"),
        (lambda p, a, c: p.init(TCubeTiling()), "tiling.m must be from 1"),
        (lambda p, a, c: prepared(a, c, c, None), "b must be int8, but got float16"),
        (lambda p, a, c: prepared(a, a, c, None), "must have a tiling"),
    ],
)
def test_matmul_refuses(call, message):
    def kernel(a, c):
        call(prepared(a, a, c, one_core(16, 16, 16)), a, c)

    with pytest.raises(RuntimeError, match=message):
        launch(kernel, torch.zeros(256, dtype=torch.int8), torch.zeros(256).half())
