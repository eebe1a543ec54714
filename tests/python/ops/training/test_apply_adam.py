from contextlib import nullcontext

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, every_float
from low_precision import BF16, FP16, ones
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, single
from torch_npu import npu_apply_adam_w

from foothill import HazardWarning


def as_dtype(dtype, *numbers):
    """Upstream hands an optimiser's numbers to the chip in the dtype of the parameter."""
    return torch.tensor(numbers).to(dtype).tolist()


@every_float
@pytest.mark.parametrize("option", [False, True])
@pytest.mark.parametrize("bert", [False, True])
def test_other_adams(tier, dtype, option, bert):
    dtype = FP16 if bert and dtype == BF16 else dtype
    given = torch.rand(4, 7, 11).to(dtype)
    var, m, v, g = given.double()
    g = g / 4 if bert and option else g
    lr, b1, b2, eps, decay, p1, p2 = as_dtype(dtype, 0.1, 0.9, 0.8, 0.01, 0.3, 0.81, 0.64)
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    *out, grad = given.npu()
    if bert:
        var = var - lr * (m / (v.sqrt() + eps) + decay * var)
        torch_npu.npu_bert_apply_adam(
            0.1, 0.9, 0.8, 0.01, grad, 2 if option else -1, 8, 0.3, out=out
        )
    else:
        direction = b1 * m + (1 - b1) * g if option else m
        var = var - lr * (1 - p2) ** 0.5 / (1 - p1) * direction / (v.sqrt() + eps)
        torch_npu.npu_apply_adam(0.81, 0.64, 0.1, 0.9, 0.8, 0.01, grad, False, option, out=out)
    assert_rounds(torch.stack(out), torch.stack([var, m, v]))


@every_float
@pytest.mark.parametrize(("maximize", "amsgrad"), [(False, False), (True, False), (False, True)])
def test_adam_w_takes_the_step_of_pytorchs(tier, dtype, maximize, amsgrad):
    var, m, grad = torch.randn(3, 7, 11).to(dtype)
    v = torch.rand(11, 7).to(dtype).T
    exact = var.double()
    exact.grad = grad.double()
    lr, eps, decay = as_dtype(dtype, 0.1, 1e-3, 0.2)
    betas = 0.75, 0.875  # Their squares too are exact in every dtype.
    peer = torch.optim.AdamW([exact], lr, betas, eps, decay, amsgrad, maximize=maximize)
    peer.state[exact] = {"step": torch.tensor(2.0), "exp_avg": m.double(), "exp_avg_sq": v.double()}
    largest = torch.rand(7, 11).to(dtype)
    peer.state[exact]["max_exp_avg_sq"] = largest.double()
    peer.step()
    out = var.npu().requires_grad_(), m.npu(), v.npu()
    settings = 0.75**2, 0.875**2, 0.1, 0.2, *betas, 1e-3
    maximum = largest.npu() if amsgrad else None
    with pytest.warns(HazardWarning, match="never updates") if amsgrad else nullcontext():
        results = npu_apply_adam_w(*settings, grad.npu(), maximum, amsgrad, maximize, out=out)
    if amsgrad:  # PyTorch's maximum has moved on, and the chip's has not.
        assert not torch.equal(peer.state[exact]["max_exp_avg_sq"], largest.double())
        assert torch.equal(maximum.cpu(), largest)
    expected = exact, peer.state[exact]["exp_avg"], peer.state[exact]["exp_avg_sq"]
    for result, given, value in zip(results, out, expected, strict=True):
        assert result is given
        assert_rounds(given, value)


def adam_sample(before, *after):
    grad, *out = (single(4) for _ in range(4))
    return samples.call(*[0.5] * before, grad, *after, out=out)


def test_adam_needs_out():
    with pytest.raises(RuntimeError, match="missing value for argument 'out'"):
        npu_apply_adam_w(*[0.5] * 7, ones(3), None, False, False)


SAMPLES = {
    "npu.npu_apply_adam_w.out": lambda: adam_sample(7, None, False, False),
    "npu.npu_apply_adam.out": lambda: adam_sample(6, False, True),
    "npu.npu_bert_apply_adam.out": lambda: adam_sample(4, 1, 2, 0.1),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("apply_adam_w.out", lambda: {"out": [ones(4), ones(4), ones(1)]}, "v must have shape [4]"),
        ("apply_adam_w.out", lambda: {"amsgrad": True}, "max_grad_norm input must be entered"),
        (
            "apply_adam_w.out",
            lambda: {"out": [ones(4), *[ones(4)] * 2]},
            OfValues("must not share memory, but out[1] and out[2]"),
        ),
        ("bert_apply_adam.out", lambda: {"adam_mode": 1}, "adam_mode is not implemented"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
