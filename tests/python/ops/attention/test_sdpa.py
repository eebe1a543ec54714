import pytest
import torch
import torch.nn.functional as F
from attention_reference import BF16, FP16, FP32, attend, check, operands, outside
from torch.nn.attention import SDPBackend, sdpa_kernel

OURS = "ScaledDotProductFusedAttentionOverrideableBackward0"


def compare(inputs, reference, function=F.scaled_dot_product_attention, **options):
    """Checks the result and the gradient of each float input, and returns the result."""
    leaves = [t.npu().requires_grad_(t.is_floating_point()) for t in inputs]
    exact = [t.double().requires_grad_() if t.is_floating_point() else t for t in inputs]
    out, expected = function(*leaves, **options), reference(*exact)
    check(out, expected)
    dy = torch.randn(out.shape).to(out.dtype)
    out.backward(dy.npu())
    expected.backward(dy.double())
    for leaf, twin in zip(leaves, exact, strict=True):
        if leaf.requires_grad:
            check(leaf.grad, twin.grad, out.dtype)
    return out


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(2, 4, 2, 45, 70, 24), (1, 3, 3, 70, 33, 16, 40)])
def test_values_and_gradients(tier, shape, causal, dtype):
    hidden = outside(*shape[3:5], from_end=False) if causal else None
    inputs = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in operands(*shape, dtype=dtype)]
    out = compare(
        inputs,
        lambda *qkv: attend(*qkv, shape[5] ** -0.5, hidden),
        is_causal=causal,
        enable_gqa=True,
    )
    assert out.grad_fn.name() == OURS
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("shape", [(40, 50), (1, 50), (3, 40, 50), (2, 1, 1, 50), (2, 3, 40, 50)])
def test_masks_broadcast(shape):
    inputs = operands(2, 3, 3, 40, 50, 16)
    shown = torch.rand(shape) < 0.6
    if shape[-2] > 1:
        shown[..., 2, :] = False
    compare([*inputs, shown], lambda q, k, v, mask: attend(q, k, v, 0.3, ~mask), scale=0.3)
    for dtype in (FP16, FP32):
        out = compare(
            [*inputs, torch.randn(shape).to(dtype)],
            lambda q, k, v, bias: attend(q, k, v, 0.25, bias=bias),
        )
        assert out.grad_fn.name() == OURS


def test_a_mask_of_one_column():
    shown = torch.rand(40, 1) < 0.5
    compare(
        [*operands(1, 2, 2, 40, 50, 16), shown], lambda q, k, v, mask: attend(q, k, v, 0.25, ~mask)
    )


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
def test_padding_hidden_by_the_lowest_number(dtype):
    inputs = operands(1, 2, 2, 70, 70, 16, dtype=dtype)
    mask = (outside(70, 70) | (torch.arange(70) < 3)).to(dtype) * torch.finfo(dtype).min
    leaves = [t.npu().requires_grad_() for t in inputs]
    out = F.scaled_dot_product_attention(*leaves, mask.npu())
    check(out[:, :, 3:], attend(*inputs, 0.25, mask != 0)[:, :, 3:])
    assert all(t.isfinite().all() for t in (out, *torch.autograd.grad(out[:, :, 3:].sum(), leaves)))


def test_rows_that_are_not_dense():
    inputs = [t.mT.contiguous().mT for t in operands(2, 2, 2, 40, 50, 16, dtype=FP32)]
    assert compare(inputs, lambda *qkv: attend(*qkv, 0.25)).stride() == inputs[0].stride()


def test_dropout_is_the_same_in_both_passes():
    q, k, _ = operands(2, 2, 2, 40, 48, 48, dtype=FP32)
    torch.manual_seed(3)
    kept = (
        F.scaled_dot_product_attention(
            q.npu(), k.npu(), torch.eye(48).expand(2, 2, -1, -1).npu(), dropout_p=0.25
        ).cpu()
        > 0
    )
    assert abs(kept.double().mean() - 0.75) < 0.02
    torch.manual_seed(3)
    compare(
        [q, k, k + 1],
        lambda *qkv: attend(*qkv, 48**-0.5, factors=kept.double() / 0.75),
        dropout_p=0.25,
    )


def test_what_the_kernel_does_not_take_goes_to_pytorch():
    q, k, v = (t.npu().requires_grad_() for t in operands(2, 2, 2, 40, 70, 16, dtype=FP32))
    assert F.scaled_dot_product_attention(q, k, v).grad_fn.name() == OURS
    short, wide = (q, k[:, :, :50], v[:, :, :50]), [t.to("npu", torch.float64) for t in (q, k, v)]
    for inputs in [(q[0], k[0], v[0]), (q, k[:1], v[:1]), short, wide]:
        out = F.scaled_dot_product_attention(*inputs)
        assert out.grad_fn.name() != OURS
        check(out, attend(*(t.cpu() for t in inputs), 0.25), FP32)
    for backend in (SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel(backend):
            name = F.scaled_dot_product_attention(q, k, v).grad_fn.name()
        assert (name == OURS) == (backend != SDPBackend.MATH)
    for inputs in [
        (q, k[..., :8], v),
        (q, k, v, torch.ones(40, 49).npu()),
        (q, k, v, torch.ones(40, 70)),
    ]:
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(*inputs)
    with pytest.raises(RuntimeError, match="need another backend"):
        torch.ops.aten._scaled_dot_product_fused_attention_overrideable(q, k, v[:, :, :9])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    q, k, v = (t.unflatten(0, (2, 1)) for t in operands(2, 2, 2, 9, 70, 16, dtype=FP32))
    of_query = torch.func.grad(lambda *qkv: F.scaled_dot_product_attention(*qkv).sum())
    exact = q.double().requires_grad_()
    attend(exact, k, v, 0.25).sum().backward()
    check(torch.vmap(of_query)(q.npu(), k.npu(), v.npu()), exact.grad)


def test_compiled():
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True),
        backend="aot_eager",
        dynamic=True,
        fullgraph=True,
    )
    compare(
        operands(2, 3, 3, 40, 40, 16), lambda *qkv: attend(*qkv, 0.25, outside(40, 40)), compiled
    )
