"""Our GEMM on every tier, and PyTorch's own products on the device."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from float_products import (
    LEFT_TO_PYTORCH,
    check,
    every_dtype,
    on_the_chosen_gemm,
    random,
    without_pytorchs_gemm,
)
from samples import NZ


def gemm(x, weight, bias=None):
    """One group is a plain product, which no tier leaves to PyTorch."""
    with without_pytorchs_gemm():
        biases = None if bias is None else [bias]
        return torch_npu.npu_grouped_matmul([x], [weight], bias=biases, group_type=-1)[0]


@every_dtype
@pytest.mark.parametrize("layout", ["plain", "transposed x", "transposed weight", "nz"])
def test_our_gemm(tier, dtype, layout):
    for m, k, n in [(1, 75, 43), (4, 300, 130), (16, 129, 65), (37, 75, 43), (70, 530, 100)]:
        k, n = (k + -k % 16, n + -n % 16) if layout == "nz" else (k, n)
        a, b = random(m, k, dtype=dtype), random(k, n, dtype=dtype)
        bias = random(n, dtype=dtype if dtype == torch.float16 else torch.float32)
        x = a.T.contiguous().npu().T if layout == "transposed x" else a.npu()
        weight = b.T.contiguous().npu().T if layout == "transposed weight" else b.npu()
        weight = torch_npu.npu_format_cast(weight, NZ) if layout == "nz" else weight
        check(gemm(x, weight, bias.npu()), a.double() @ b.double() + bias, dtype)


def test_a_nan_stays_in_its_row(tier):
    left = torch.full((32, 33), torch.nan, dtype=torch.bfloat16)
    left[0] = 1
    out = gemm(left.npu(), torch.ones(33, 64, dtype=torch.bfloat16).npu()).cpu()
    assert (out[0] == 33).all() and out[1:].isnan().all()


def test_each_tier_chooses_its_gemm(tier):
    x = torch.ones(16, 16).npu()
    for product in (torch.mm, lambda a, b: torch.bmm(a[None], b[None]), F.linear):
        outcome = contextlib.nullcontext()
        if tier in LEFT_TO_PYTORCH:
            outcome = pytest.raises(AssertionError, match="PyTorch's GEMM ran")
        with without_pytorchs_gemm(), outcome:
            assert (product(x, x) == 16).all()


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

    with on_the_chosen_gemm(tier, dtype):
        results = run(x, weight, bias)
    for got, expected in zip(results, run(*(t.double() for t in host)), strict=True):
        check(got.detach(), expected.detach(), dtype)


def test_an_optimiser_step_on_an_nz_weight_is_seen():
    weight = torch_npu.npu_format_cast(torch.randn(32, 48).npu(), NZ).requires_grad_()
    x = torch.randn(20, 48).npu()
    F.linear(x, weight).sum().backward()
    torch.optim.SGD([weight], lr=1).step()
    with torch.no_grad():
        check(F.linear(x, weight), F.linear(x.cpu().double(), weight.cpu().double()), x.dtype)


@every_dtype
def test_strided_and_broadcast_operands(tier, dtype):
    a, b, c = (random(*shape, dtype=dtype) for shape in [(3, 9, 40), (3, 20, 22), (9, 22)])
    for call in [
        lambda a, b, c: a[..., ::2] @ b,
        lambda a, b, c: a[..., :20] @ b[:1].expand(3, 20, 22),
        lambda a, b, c: a[0, :1, :1].expand(9, 20) @ b[1],
        lambda a, b, c: torch.addmm(c[:, 0].repeat(6)[:44:2], a[0, :, :20], b[0]),
    ]:
        with on_the_chosen_gemm(tier, dtype):
            out = call(a.npu(), b.npu(), c.npu())
        check(out, call(a.double(), b.double(), c.double()), dtype)


@every_dtype
def test_degenerate_forms(dtype):
    a, b, c = (random(*shape, dtype=dtype) for shape in [(9, 20), (20, 22), (9, 22)])
    for call in [
        lambda a, b, c: torch.addmm(c[0, :1], a, b),
        lambda a, b, c: torch.addmm(c, a, b, beta=0, alpha=2),
        lambda a, b, c: a[:, :0] @ b[:0] + 1,
    ]:
        check(call(a.npu(), b.npu(), c.npu()), call(a.double(), b.double(), c.double()), dtype)


def test_bad_operands_get_pytorchs_errors():
    x = torch.ones(4, 16).npu()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        x @ x
    with pytest.raises(RuntimeError, match="same device"):
        x @ x.T.to("npu:1")
    with pytest.raises(RuntimeError, match="same device"):
        torch.addmm(torch.ones(16), x.T, x)
