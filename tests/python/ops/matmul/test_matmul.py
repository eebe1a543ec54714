"""npu_transpose_batchmatmul, and PyTorch's own products on the device."""

import re

import pytest
import samples
import torch
import torch.nn.functional as F
import torch_npu

NZ = 29
# Half a unit in the last place, and for float32 the error of the sums.
TOLERANCES = {torch.float32: 1e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def check(out, expected, dtype):
    assert out.dtype == dtype
    atol = 3e-5 * expected.abs().max().item()
    torch.testing.assert_close(out.cpu().double(), expected, rtol=TOLERANCES[dtype], atol=atol)


def random(*shape, dtype):
    return torch.randn(shape).to(dtype)


@every_dtype
@pytest.mark.parametrize("form", ["plain", "rows first", "transposed weight", "nz"])
def test_transpose_batchmatmul(tier, dtype, form):
    for batch, m, k, n in [(1, 1, 16, 16), (5, 3, 48, 80), (3, 41, 528, 48)]:
        a, b = random(batch, m, k, dtype=dtype), random(batch, k, n, dtype=dtype)
        x1, x2, options = a.npu(), b.npu(), {}
        if form == "rows first":
            x1, options = x1.transpose(0, 1).contiguous(), {"perm_x1": [1, 0, 2]}
        elif form == "transposed weight":
            x2, options = x2.mT.contiguous(), {"perm_x2": [0, 2, 1], "perm_y": [1, 0, 2]}
        elif form == "nz":
            x2 = torch_npu.npu_format_cast(x2, NZ)
        out = torch_npu.npu_transpose_batchmatmul(x1, x2, **options)
        assert out.is_contiguous()
        check(out, (a.double() @ b.double()).transpose(0, 1), dtype)


@pytest.mark.parametrize("parts", [2, 3, 4])
def test_batch_split_factor(parts):
    a, b = torch.randn(6, 5, 32), torch.randn(6, 32, 16)
    out = torch_npu.npu_transpose_batchmatmul(a.npu(), b.npu(), batch_split_factor=parts)
    rows = (a.double() @ b.double()).transpose(0, 1).reshape(5, parts, -1)
    check(out, rows.transpose(0, 1), torch.float32)


def test_a_packed_scale_gives_int8():
    a, b = torch.randint(-9, 9, (2, 7, 16)).half(), torch.randint(-9, 9, (2, 16, 32)).half()
    scale, offset = torch.randint(1, 16, (64,)) / 8, torch.randint(-20, 20, (64,))
    # The low 13 bits of the scale must be ignored.
    words = (scale.view(torch.int32).long() | 0x1FFF) | (offset & 0x1FF) << 37
    out = torch_npu.npu_transpose_batchmatmul(a.npu(), b.npu(), scale=words.npu())
    sums = (a.double() @ b.double()).transpose(0, 1).reshape(7, 1, 64)
    assert torch.equal(out.cpu(), (sums * scale + offset).trunc().clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 16), (2, 16, 16)], {"perm_x1": [1, 1, 2]}, "perm_x1 should be [0, 1, 2] or"),
        ([(2, 3, 16), (2, 16, 16)], {"perm_x2": [1, 0, 2]}, "perm_x2 should be"),
        ([(2, 3, 16), (2, 16, 16)], {"perm_y": [0, 1, 2]}, "perm_y should be [1, 0, 2], but got"),
        ([(2, 3, 16), (2, 16, 16)], {"bias": torch.ones(16)}, "The bias is not supported"),
        ([(2, 3, 16), (2, 16, 16)], {"batch_split_factor": 3}, "divide B = 2 or N = 16"),
        ([(2, 3, 16), (2, 16, 16)], {"batch_split_factor": 0}, "must be positive"),
        ([(3, 16), (2, 16, 16)], {}, "input must have 3 dimensions"),
        ([(2, 3, 16), (1, 16, 16)], {}, "weight must have shape [2, 16, 16], but got [1, 16, 16]"),
        ([(2, 3, 24), (2, 24, 16)], {}, "multiples of 16, but got K = 24 and N = 16"),
        ([(1, 64, 1024), (64, 1024, 16)], {"perm_x1": [1, 0, 2]}, "1 to 65535, but got 65536"),
    ],
)
def test_bad_input(shapes, options, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        torch_npu.npu_transpose_batchmatmul(*(torch.ones(s).npu() for s in shapes), **options)


def test_bad_dtypes():
    x = torch.ones(1, 16, 16).npu()
    for operands, message in [
        ((x.long(), x), "input's type supported for float16, float32 and bfloat16"),
        ((x, x.long()), "weight's type supported for float16, float32 and bfloat16"),
        ((x.bfloat16(), x.half()), "weight must be bfloat16, but got float16"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch_npu.npu_transpose_batchmatmul(*operands)


@every_dtype
@pytest.mark.parametrize("nz", [False, True])
@pytest.mark.parametrize("rows", [1, 37])
def test_linear_and_its_gradients(tier, dtype, nz, rows):
    host = [random(*shape, dtype=dtype) for shape in [(2, rows, 75), (43, 75), (43,)]]
    x, weight, bias = (t.npu() for t in host)
    weight = torch_npu.npu_format_cast(weight, NZ) if nz else weight
    upstream = random(2, rows, 43, dtype=dtype)

    def run(*inputs):
        out = F.linear(*(t.requires_grad_() for t in inputs))
        return out, *torch.autograd.grad(out, inputs[:2], upstream.to(out))

    for got, expected in zip(run(x, weight, bias), run(*(t.double() for t in host)), strict=True):
        check(got.detach(), expected.detach(), dtype)


def test_an_optimiser_step_on_an_nz_weight_is_seen():
    weight = torch_npu.npu_format_cast(torch.randn(32, 48).npu(), NZ).requires_grad_()
    x = torch.randn(20, 48).npu()
    F.linear(x, weight).sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    with torch.no_grad():
        check(F.linear(x, weight), F.linear(x.cpu().double(), weight.cpu().double()), x.dtype)


@every_dtype
def test_strided_and_broadcast_operands(dtype):
    a, b, c = (random(*shape, dtype=dtype) for shape in [(3, 9, 40), (3, 20, 22), (9, 22)])
    for call in [
        lambda a, b, c: a[..., ::2] @ b,
        lambda a, b, c: a[..., :20] @ b[:1].expand(3, 20, 22),
        lambda a, b, c: a[0, :1, :1].expand(9, 20) @ b[1],
        lambda a, b, c: torch.addmm(c[0, :1], a[0, :, :20], b[0]),
        lambda a, b, c: torch.addmm(c[:, 0].repeat(6)[:44:2], a[0, :, :20], b[0]),
        lambda a, b, c: torch.addmm(c, a[0, :, :20], b[0], beta=0, alpha=2),
        lambda a, b, c: a[0, :, :0] @ b[0, :0] + 1,
    ]:
        check(call(a.npu(), b.npu(), c.npu()), call(a.double(), b.double(), c.double()), dtype)


def test_a_nan_stays_in_its_row(tier):
    left = torch.full((32, 33), torch.nan, dtype=torch.bfloat16)
    left[0] = 1
    out = (left.npu() @ torch.ones(33, 64, dtype=torch.bfloat16).npu()).cpu()
    assert (out[0] == 33).all() and out[1:].isnan().all()


def test_bad_operands_get_pytorchs_errors():
    x = torch.ones(4, 16).npu()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ x
    with pytest.raises(RuntimeError, match="same device"):
        x @ x.T.to("npu:1")
    with pytest.raises(RuntimeError, match="same device"):
        torch.addmm(torch.ones(16), x.T, x)


SAMPLES = {
    "npu.npu_transpose_batchmatmul": lambda: samples.call(
        samples.half(2, 3, 16), samples.half(2, 16, 32)
    ),
}
