import pytest
import samples
import torch
import torch_npu
from low_precision import call, integers, moved, pack_int4
from refusals import assert_refuses, refusals

BF16, FP16 = torch.bfloat16, torch.float16


def run(*arguments, **options):
    return call(torch_npu.npu_weight_quant_batchmatmul, *arguments, **options)


def reference(x, weight, scale, offset=None, group_size=0):
    """More than four rows see weights that are rounded to their dtype, as on the chip."""
    dtype = x.dtype if x.numel() > 4 * x.size(-1) else torch.float64

    def by_row(values):
        values = values.to(dtype)
        return values.repeat_interleave(group_size, 0)[: x.size(-1)] if group_size else values

    weight = weight.to(dtype) + (0 if offset is None else by_row(offset))
    return x.double() @ (weight * by_row(scale)).double()


def check(out, expected, dtype):
    assert out.dtype == dtype
    rtol, atol = 4e-3 if dtype == BF16 else 5e-4, 2e-5 * expected.abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("mode", ["tensor", "channel", "group"])
def test_values(tier, dtype, bits, transposed, mode):
    for m, k, n in [(1, 72, 8), (4, 328, 136), (5, 136, 72), (37, 648, 280), (97, 136, 40)]:
        x, values = torch.randn(m, k).to(dtype), integers(k, n, limit=2 ** (bits - 1))
        pack = pack_int4 if bits == 4 else torch.Tensor.contiguous
        weight = pack(values.T).T if transposed else pack(values)
        group_size = 64 * (mode == "group")
        shape = {"tensor": (1,), "channel": (1, n), "group": (-(-k // 64), n)}[mode]
        scale, offset = (torch.randn(shape) / 30).to(dtype), (3 * torch.randn(shape)).to(dtype)
        if transposed:
            scale, offset = (t.t().contiguous().t() for t in (scale, offset))
        bias = torch.randn(n).to(FP16 if dtype == FP16 else torch.float32)
        for shift in None, offset, offset.round():
            out = run(x, weight, scale, shift, bias=bias, antiquant_group_size=group_size)
            check(out, reference(x, values, scale, shift, group_size) + bias, dtype)


@pytest.mark.parametrize(("left", "right"), [((2, 3), (2, 3)), ((3,), ()), ((), (2,))])
def test_batches(left, right):
    x, weight = torch.randn(*left, 6, 40).half(), integers(*right, 40, 9)
    scale = torch.rand(9).half()
    check(run(x, weight, scale), reference(x, weight, scale), FP16)


@pytest.mark.parametrize("m", [2, 9])
@pytest.mark.parametrize("count", [1, 16])
def test_quantised_output_takes_the_truncated_scale_and_the_rounded_offset(m, count):
    x, weight = integers(m, 32, limit=4).half(), integers(32, 16, limit=4)
    bias, offset = integers(16, limit=9).half(), torch.linspace(-9.25, 9.25, count)
    scale = torch.full((count,), 1.5 + 2**-11)
    expected = ((x.double() @ weight.double() + bias) * 1.5 + offset.round()).round()
    words = scale.view(torch.int32).long() | (offset.round().long() & 0x1FF) << 37
    for options in {"quant_scale": scale, "quant_offset": offset}, {"quant_scale": words}:
        out = run(x, weight, torch.ones(1).half(), bias=bias, **options)
        assert torch.equal(out, expected.clamp(-128, 127).to(torch.int8))


def test_a_packed_antiquant_scale():
    x, weight = torch.randn(7, 64).half(), integers(128, 64).T
    scale, offset = torch.rand(128).half().float(), integers(128, limit=5).int()
    bias = torch.randn(128).half()
    out = run(x, weight, scale.view(torch.int32).long(), offset, bias=bias)
    check(out, x.double() @ (weight.double() + offset) * scale + bias, FP16)


def test_small_float_weights(ascend950):
    x = torch.randn(5, 96).half()
    codes = torch.randint(16, (96, 136))
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    words = (codes.view(96, -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
    fp8 = torch.randn(136, 96).to(torch.float8_e4m3fn).T
    for weight, values in [
        (fp8, fp8.half()),
        (words.view(torch.float32), torch.cat([table, -table])[codes].half()),
    ]:
        scale = torch.rand(3, 136).half()
        out = torch_npu.npu_weight_quant_batchmatmul(
            x.npu(), weight.npu(), scale.npu(), antiquant_group_size=32
        )
        expected = x.double() @ (values * scale.repeat_interleave(32, 0)).double()
        torch.testing.assert_close(out.cpu().double(), expected, rtol=5e-4, atol=1e-3)
    e8m0 = torch.randint(124, 130, (3, 136), dtype=torch.uint8)
    powers = torch.exp2(e8m0 - 127.0).half()
    assert torch.equal(*(run(x, weight, s, antiquant_group_size=32) for s in (e8m0, powers)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(1,), (40,), (1, 40)])
def test_batches_of_float8_weights(ascend950, transposed, shape):
    x, weight = torch.randn(2, 5, 48).half(), torch.randn(2, 48, 40).to(torch.float8_e4m3fn)
    weight = weight.mT.contiguous().mT if transposed else weight
    scale = (2.0 ** torch.randint(-3, 3, shape)).half()
    check(run(x, weight, scale), x.double() @ (weight.double() * scale), FP16)


def halves(*shape):
    return torch.ones(shape, dtype=FP16)


@refusals(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 64)}, "x must be float16 or bfloat16, but got float32"),
        ({"x": halves(0, 64)}, "x must not be empty"),
        ({"x": halves(2, 63)}, "should be equal. but x_k_dim is 63, weight_k_dim is 64"),
        ({"x": halves(3, 2, 64), "weight": integers(1, 64, 8)}, "batch of x is diff from batch"),
        ({"weight": integers(64, 65536)}, "at most 65535, but got 64 and 65536"),
        ({"weight": integers(64, 8).view(torch.float8_e5m2)}, "FOOTHILL_CHIP=Ascend950PR"),
        ({"weight_dtype": torch_npu.int4}, "a weight of int8 cannot hold weight_dtype int4"),
        ({"antiquant_group_size": 64}, "can be either 0 or a multiple of 32"),
        ({"antiquant_group_size": 32}, "antiquant_scale must have shape [2, 8], but got [8]"),
        ({"antiquant_scale": torch.ones(8)}, "antiquant_scale must be float16 or int64"),
        ({"antiquant_scale": torch.ones(8).long()}, "an int64 antiquant_scale needs"),
        ({"antiquant_offset": halves(1)}, "antiquant_offset must have shape [8], but got [1]"),
        ({"quant_offset": torch.ones(8)}, "cannot exist in isolation from quant_scale"),
        ({"bias": torch.ones(8)}, "bias must be float16, but got float32"),
        ({"inner_precise": 2}, "inner_precise only support 0 or 1"),
    ],
)
def test_bad_input(changes, message):
    good = {"x": halves(2, 64), "weight": integers(64, 8), "antiquant_scale": halves(8)}
    arguments = {name: moved(value, "npu") for name, value in (good | changes).items()}
    assert_refuses("npu_weight_quant_batchmatmul", arguments, message)


SAMPLES = {
    "npu.npu_weight_quant_batchmatmul": lambda: samples.call(
        samples.half(3, 8), samples.int8(8, 5), samples.half(5)
    ),
}
