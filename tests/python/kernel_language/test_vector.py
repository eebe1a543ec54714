import math
import operator
from fractions import Fraction

import asc
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_helpers import at, launch, on_chip, scratch

FLOATS = [torch.float16, torch.float32]
COUNT = 201
Round = asc.RoundMode

# Of dst, src0 and src1.
BINARY = {
    asc.add: lambda d, a, b: a + b,
    asc.sub: lambda d, a, b: a - b,
    asc.mul: lambda d, a, b: a * b,
    asc.div: lambda d, a, b: a / b,
    asc.max: lambda d, a, b: a.maximum(b),
    asc.min: lambda d, a, b: a.minimum(b),
    asc.add_relu: lambda d, a, b: (a + b).relu(),
    asc.sub_relu: lambda d, a, b: (a - b).relu(),
    asc.mul_add_dst: lambda d, a, b: a * b + d,
    asc.fused_mul_add: lambda d, a, b: a * d + b,
}
WITH_SCALAR = {
    asc.adds: lambda d, a, s: a + s,
    asc.muls: lambda d, a, s: a * s,
    asc.maxs: lambda d, a, s: a.clamp(min=s),
    asc.mins: lambda d, a, s: a.clamp(max=s),
    asc.axpy: lambda d, a, s: a * s + d,
    asc.leaky_relu: lambda d, a, s: F.leaky_relu(a, s),
}
UNARY = {
    asc.copy: torch.clone,
    asc.abs: torch.abs,
    asc.relu: torch.relu,
    asc.exp: torch.exp,
    asc.ln: torch.log,
    asc.sqrt: torch.sqrt,
    asc.rsqrt: torch.rsqrt,
    asc.reciprocal: torch.reciprocal,
    asc.adv.tanh: torch.tanh,
    asc.adv.erf: torch.erf,
    asc.adv.sigmoid: torch.sigmoid,
    asc.adv.silu: F.silu,
    asc.adv.gelu: lambda x: F.gelu(x, approximate="tanh"),
}


def check_floats(call, formula, dtype):
    """The instruction changes COUNT elements of dst, and no more."""
    tensors = (2 * torch.randn(3, COUNT + 7)).to(dtype)
    tensors[1, :4] = torch.tensor([math.nan, 0, 9, -9])
    out = on_chip(call, *tensors)[0]
    expected = formula(*tensors.double())
    expected[COUNT:] = tensors[0, COUNT:]
    tolerance = 4 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps / 2
    torch.testing.assert_close(out.double(), expected, rtol=tolerance, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("instruction", BINARY)
def test_binary(instruction, dtype):
    check_floats(lambda d, a, b: instruction(d, a, b, COUNT), BINARY[instruction], dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("instruction", WITH_SCALAR)
def test_with_scalar(instruction, dtype):
    rounded = torch.tensor(0.3, dtype=dtype).item()
    check_floats(
        lambda d, a, b: instruction(d, a, 0.3, count=COUNT),
        lambda d, a, b: WITH_SCALAR[instruction](d, a, rounded),
        dtype,
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("instruction", UNARY)
def test_unary(instruction, dtype):
    formula = UNARY[instruction]
    check_floats(lambda d, a, b: instruction(d, a, COUNT), lambda d, a, b: formula(a), dtype)


def test_only_the_950_computes_in_bfloat16(request):
    def check():
        check_floats(lambda d, a, b: asc.mul(d, a, b, COUNT), BINARY[asc.mul], torch.bfloat16)

    with pytest.raises(RuntimeError, match="int16, int32, float16 or float32, but got bfloat16"):
        check()
    request.getfixturevalue("ascend950")
    check()


@pytest.mark.parametrize(
    ("call", "formula", "dtype"),
    [
        (lambda d, a, b: asc.add(d, a, b, 50), operator.add, np.int16),
        (lambda d, a, b: asc.sub(d, a, b, 50), operator.sub, np.int32),
        (lambda d, a, b: asc.mul(d, a, b, 50), operator.mul, np.int32),
        (lambda d, a, b: asc.max(d, a, b, 50), np.maximum, np.int32),
        (lambda d, a, b: asc.min(d, a, b, 50), np.minimum, np.int16),
        (lambda d, a, b: asc.relu(d, a, 50), lambda a, b: a.clip(0), np.int32),
        (lambda d, a, b: asc.muls(d, a, -3, 50), lambda a, b: a * -3, np.int32),
        (lambda d, a, b: asc.bitwise_and(d, a, b, 50), operator.and_, np.uint16),
        (lambda d, a, b: asc.bitwise_or(d, a, b, 50), operator.or_, np.int16),
        (lambda d, a, b: asc.bitwise_not(d, a, 50), lambda a, b: ~a, np.uint16),
        (lambda d, a, b: asc.shift_left(d, a, 5, 50), lambda a, b: a << 5, np.int32),
        (lambda d, a, b: asc.shift_right(d, a, 5, 50), lambda a, b: a >> 5, np.int16),
        (lambda d, a, b: asc.shift_right(d, a, 5, 50), lambda a, b: a >> 5, np.uint32),
    ],
)
def test_integers_wrap_around(call, formula, dtype):
    limits = np.iinfo(dtype)
    arrays = np.random.randint(limits.min, limits.max, (3, 50), dtype)
    out = on_chip(call, *torch.from_numpy(arrays))[0]
    assert out.tolist() == formula(arrays[1], arrays[2]).tolist()


@given(st.data(), st.sampled_from(FLOATS), st.integers(0, 3))
def test_masks_repeats_and_strides(data, dtype, repeats):
    width, block = 256 // dtype.itemsize, 32 // dtype.itemsize
    if data.draw(st.booleans()):
        lanes = range(mask := data.draw(st.integers(0, width)))
    else:
        bits = data.draw(st.integers(0, 2**width - 1))
        mask, lanes = [bits % 2**64, bits >> 64], [i for i in range(width) if bits >> i & 1]
    block_strides = [data.draw(st.integers(low, 3)) for low in (1, 0, 0)]
    repeat_strides = [data.draw(st.integers(0, 24)) for _ in range(3)]
    tensors = torch.randint(-99, 99, (3, 72 * block)).to(dtype)
    expected, a, b = tensors.tolist()
    for repeat in range(repeats):
        for lane in lanes:
            i, j, k = (
                (repeat * across + lane // block * within) * block + lane % block
                for within, across in zip(block_strides, repeat_strides, strict=True)
            )
            expected[i] = a[j] - b[k]
    params = asc.BinaryRepeatParams(*block_strides, *repeat_strides)
    out = on_chip(lambda d, a, b: asc.sub(d, a, b, mask, repeats, params), *tensors)[0]
    assert out.tolist() == expected


def test_a_repeat_sees_what_the_last_one_wrote():
    rows, params = torch.randint(0, 9, (5, 64)).float(), asc.BinaryRepeatParams(1, 1, 1, 0, 0, 8)
    total, _ = on_chip(
        lambda d, a: asc.add(d, d, a, mask=64, repeat_times=5, repeat_params=params),
        torch.zeros(64),
        rows,
    )
    assert torch.equal(total, rows.sum(0))


def test_duplicate_brcb_and_index():
    def body(strided, blocks, counted):
        asc.duplicate(strided, 7, [0b101], 2, 1, 1)
        asc.create_vec_index(counted, -2.5, 16)
        asc.brcb(blocks, counted, 2)

    strided, blocks, counted = on_chip(body, torch.zeros(16), torch.zeros(16, 8), torch.zeros(16))
    assert strided.nonzero().flatten().tolist() == [0, 2, 8, 10]
    assert torch.equal(counted, torch.arange(16) - 2.5)
    assert torch.equal(blocks, counted[:, None].expand(16, 8))


def test_a_scalar_past_int64_keeps_its_sign_as_a_float():
    (filled,) = on_chip(lambda dst: asc.duplicate(dst, 2**63, 8), torch.zeros(8))
    assert filled.tolist() == [2.0**63] * 8


def cast(values, dtype, mode):
    count = len(values)
    out = torch.zeros(count, dtype=dtype)
    return on_chip(lambda d, s: asc.cast(d, s, mode, count), out, values)[0]


WHOLE = {
    Round.CAST_RINT: round,
    Round.CAST_FLOOR: math.floor,
    Round.CAST_CEIL: math.ceil,
    Round.CAST_TRUNC: math.trunc,
    Round.CAST_ROUND: lambda x: math.trunc(x + Fraction(1 if x > 0 else -1, 2)),
    Round.CAST_ODD: lambda x: x if x == int(x) else math.floor(x) | 1,
}


@pytest.mark.parametrize("mode", WHOLE)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.int32),
        (torch.float32, torch.int64),
        (torch.float16, torch.int8),
        (torch.float16, torch.uint8),
        (torch.bfloat16, torch.int32),
    ],
)
def test_cast_to_integers_rounds_and_saturates(mode, source, target):
    values = torch.cat([torch.arange(-12, 12) / 4, 200 * torch.randn(50)]).to(source)
    limits = torch.iinfo(target)
    expected = [min(max(WHOLE[mode](Fraction(x)), limits.min), limits.max) for x in values.tolist()]
    assert cast(values, target, mode).tolist() == expected
    extremes = torch.tensor([math.inf, -math.inf, math.nan], dtype=source)
    assert cast(extremes, target, mode).tolist() == [limits.max, limits.min, 0]


@pytest.mark.parametrize("mode", WHOLE)
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16])
def test_cast_picks_the_right_neighbour(mode, target):
    # Neighbours have consecutive bit patterns, so rounding the pattern rounds the value.
    patterns = torch.cat([torch.arange(8), torch.randint(0, 0x7B00, (100,))]).repeat(4)
    quarters = torch.arange(4).repeat_interleave(108)
    low, high = ((patterns + step).short().view(target).double() for step in (0, 1))
    for sign in (1, -1):
        values = (sign * (low + (high - low) * quarters / 4)).float()
        places = (sign * (patterns.double() + quarters / 4)).tolist()
        expected = torch.tensor([abs(int(WHOLE[mode](Fraction(place)))) for place in places])
        assert torch.equal(cast(values, target, mode), sign * expected.short().view(target))


def test_cast_at_the_edges():
    large = torch.tensor([1e6, -1e6])
    assert cast(large, torch.float16, Round.CAST_NONE).tolist() == [math.inf, -math.inf]
    assert cast(large, torch.float16, Round.CAST_FLOOR).tolist() == [65504, -math.inf]
    assert cast(torch.tensor([2.5, -0.5]), torch.float32, Round.CAST_CEIL).tolist() == [3, 0]
    above_a_tie = torch.tensor([2**60 + 2**36 + 1])
    assert cast(above_a_tie, torch.float32, Round.CAST_RINT).item() == 2**60 + 2**37
    assert cast(torch.tensor([70000, -5]).int(), torch.int16, Round.CAST_NONE).tolist() == [
        32767,
        -5,
    ]


def test_cast_reads_the_top_bit_of_a_uint64_as_a_magnitude(ascend950):
    values = torch.tensor([-(2**63), -1, 5]).view(torch.uint64)
    assert cast(values, torch.float32, Round.CAST_RINT).tolist() == [2**63, 2**64, 5]
    assert cast(values, torch.int32, Round.CAST_NONE).tolist() == [2**31 - 1, 2**31 - 1, 5]


def test_a_cast_repeat_has_the_lanes_of_the_wider_type():
    params, values = asc.UnaryRepeatParams(1, 1, 8, 4), torch.randn(128).half()
    out, _ = on_chip(
        lambda d, s: asc.cast(d, s, Round.CAST_NONE, 64, 2, params), torch.zeros(128), values
    )
    assert torch.equal(out, values.float())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("by_mask", [False, True])
@pytest.mark.parametrize("mode", asc.CMPMODE)
def test_compare_and_select(mode, by_mask, dtype):
    a, b = torch.randint(-2, 3, (2, 256)).to(dtype)
    a[5] = math.nan
    extent = (256 // dtype.itemsize, dtype.itemsize) if by_mask else (256,)

    def body(bits, picked, masked, a, b):
        asc.compare_scalar(bits, a, 1, mode, *extent)
        asc.select(masked, bits, b, 9, asc.SELMODE.VSEL_TENSOR_SCALAR_MODE, *extent)
        asc.compare(bits, a, b, mode, *extent)
        asc.select(picked, bits, b, masked, asc.SELMODE.VSEL_TENSOR_TENSOR_MODE, *extent)

    bits, picked, masked, *_ = on_chip(body, torch.zeros(32, dtype=torch.uint8), a, a, a, b)
    holds = getattr(operator, mode.name.lower())
    assert bits.tolist() == np.packbits(holds(a, b).numpy(), bitorder="little").tolist()
    assert torch.equal(masked, torch.where(holds(a, 1), b, 9))
    assert torch.equal(picked, torch.where(holds(a, b), b, masked))


def test_select_can_reuse_one_repeats_bits():
    out, *_ = on_chip(
        lambda d, bits, a: asc.select(d, bits, a, d, asc.SELMODE.VSEL_CMPMASK_SPR, 130),
        torch.zeros(130),
        torch.tensor([2], dtype=torch.uint64),
        torch.ones(130),
    )
    assert out.nonzero().flatten().tolist() == [1, 65, 129]


@pytest.mark.parametrize("count", [1, 63, 129, 2000])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float16, torch.int16), (torch.float32, torch.int32)]
)
def test_reductions_of_everything(count, dtype, bits):
    def body(out, src):
        work = scratch(64, src.dtype)
        asc.reduce_sum(out, src, work, count)
        asc.reduce_max(out[1:], src, work, count, True)
        asc.reduce_min(out[3:], src, work, count, cal_index=True)

    # Every partial sum is small enough for float16 to hold it exactly.
    values = torch.randint(-10, 11, (count,))
    values[count // 2], values[count // 3] = 40, -40
    out, _ = on_chip(body, torch.zeros(5, dtype=dtype), (values / 8).to(dtype))
    assert (8 * out[[0, 1, 3]]).tolist() == [values.sum(), values.max(), values.min()]
    assert out.view(bits)[[2, 4]].tolist() == [values.argmax(), values.argmin()]


def test_a_float16_sum_rounds_at_each_level():
    values = torch.tensor([2048, 1, 1, 0]).half()
    out, _ = on_chip(lambda d, s: asc.reduce_sum(d, s, scratch(16, asc.half), 4), values, values)
    assert out[0] == 2048


def test_reductions_by_repeat_block_and_pair():
    def body(src, total, rows, tops, places, blocks, pairs):
        asc.reduce_sum(total, src, scratch(), 50, 2, 16)
        asc.whole_reduce_sum(rows, src, 50, 3, 2)
        asc.whole_reduce_max(tops, src, 50, 3)
        asc.whole_reduce_min(places, src, 50, 3, order=asc.ReduceOrder.ORDER_ONLY_INDEX)
        asc.block_reduce_sum(blocks, src, 64, 3)
        asc.block_reduce_max(blocks[24:], src, 64, 3)
        asc.block_reduce_min(blocks[48:], src, 64, 3)
        asc.pair_reduce_sum(pairs, src, 64, 3)

    src = torch.randperm(192).float().view(3, 64)
    outputs = map(torch.zeros, [1, (3, 2), (3, 2), 3, (3, 24), 96])
    _, total, rows, tops, places, blocks, pairs = on_chip(body, src, *outputs)
    active, eights = src[:, :50], src.view(24, 8)
    assert total == active[::2].sum()
    assert rows.T.tolist() == [active.sum(1).tolist(), [0, 0, 0]]
    assert torch.equal(tops[:, 0], active.amax(1))
    assert torch.equal(tops.view(torch.int32)[:, 1], active.argmax(1))
    assert torch.equal(places.view(torch.int32), active.argmin(1))
    assert torch.equal(blocks, torch.stack([eights.sum(1), eights.amax(1), eights.amin(1)]))
    assert torch.equal(pairs, src.view(96, 2).sum(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda t, g: asc.exp(t, g, 8),
            TypeError,
            "src must be a LocalTensor, but got GlobalTensor",
        ),
        (lambda t, g: asc.exp(t, t), TypeError, "exp: give either count, or mask and repeat_times"),
        (lambda t, g: asc.exp(t, t, 8.0), TypeError, "count must be an integer, but got float"),
        (lambda t, g: asc.exp(t, t, 65, 1), RuntimeError, "mask must be from 0 to 64, but got 65"),
        (lambda t, g: asc.exp(t, t, [0, 1], 1), RuntimeError, "has bit 64 set"),
        (lambda t, g: asc.exp(t, t, 8, 256), RuntimeError, "repeat_times must be from 0 to 255"),
        (lambda t, g: asc.exp(t, t, 8, None, asc.UnaryRepeatParams()), TypeError, "not a count"),
        (lambda t, g: asc.exp(t, scratch(8, asc.half), 8), RuntimeError, "src must be float32"),
        (lambda t, g: asc.exp(t, scratch(position=asc.TPosition.A1), 8), RuntimeError, "is in L1"),
        (lambda t, g: asc.adds(t, t, t, 8), TypeError, "scalar must be a number"),
        (lambda t, g: asc.reduce_max(t, t, t, 0), RuntimeError, "must be an element to reduce"),
        (
            lambda t, g: asc.cast(scratch(32, asc.int8), t, Round.CAST_RINT, 8),
            RuntimeError,
            "when src is float32, but got int8",
        ),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        launch(lambda x: call(scratch(), at(x)), torch.zeros(8))
