import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import call, ones
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, half, int32, trained

TARGET = torch.tensor([3, 0, 36, 3, 7])


every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def cross_entropy(x, reduction, weight=None, ignore_index=-100, smoothing=0.0):
    weight = torch.ones(37) if weight is None else weight
    losses, total = [], 0
    for row, label in zip(x, TARGET, strict=True):
        costs = (row.exp().sum().log() - row) * weight
        counts = label != ignore_index
        losses.append(((1 - smoothing) * costs[label] + smoothing * costs.mean()) * counts)
        total += weight[label].double() * counts
    losses = torch.stack(losses)
    return losses if reduction == "none" else losses.sum(0, True) / (reduction == "sum" or total)


@every_float
@every_reduction
def test_cross_entropy_loss(tier, dtype, reduction):
    x, weight = torch.randn(5, 37).to(dtype), torch.rand(37)
    loss, log_prob, zloss, lse = call(
        torch_npu.npu_cross_entropy_loss, x, TARGET, weight, reduction, 3, 0.2
    )
    assert_rounds(loss, cross_entropy(x.double(), reduction, weight, 3, 0.2))
    assert_rounds(log_prob, x.double() - x.double().exp().sum(1, True).log())
    assert zloss.shape == lse.shape == (0,)


@every_reduction
def test_gradients(tier, reduction):
    x = torch.randn(5, 37)
    weight, ignored = (None, -100) if reduction == "mean" else (torch.rand(37), 3)
    options = TARGET.npu(), None if weight is None else weight.npu()
    check_with_gradients(
        lambda x: torch_npu.npu_cross_entropy_loss(x, *options, reduction, ignored)[0],
        lambda x: cross_entropy(x, reduction, weight, ignored),
        x,
    )
    loss, log_prob, *_ = call(torch_npu.npu_cross_entropy_loss, x, *options, reduction, ignored)
    exact, dloss = x.double().requires_grad_(), torch.randn(loss.shape)
    cross_entropy(exact, reduction, weight, ignored).backward(dloss.double())
    backward = torch_npu.npu_cross_entropy_loss_backward
    dx = call(backward, dloss, log_prob, *options, reduction=reduction, ignore_index=ignored)
    assert_rounds(dx, exact.grad)


@every_float
def test_cross_entropy_with_logits(dtype):
    labels = torch.tensor([[0.25, 0, 0.75], [0, 1, 0]])
    check_with_gradients(
        lambda x: torch_npu.npu_softmax_cross_entropy_with_logits(x, labels.to(x)),
        lambda x: -(labels * (x.exp() / x.exp().sum(1, keepdim=True)).log()).sum(1),
        torch.randn(2, 3).to(dtype),
    )


SAMPLES = {
    "npu.npu_cross_entropy_loss": lambda: samples.call(trained(half(2, 5)), int32(4, 0).long()),
    "npu.npu_cross_entropy_loss_backward": lambda: samples.call(
        half(1), half(2, 5), int32(4, 0).long()
    ),
    "npu.npu_softmax_cross_entropy_with_logits": lambda: samples.call(
        trained(half(2, 3)), half(2, 3)
    ),
}
STATISTICS = {"npu.npu_cross_entropy_loss": {1, 2, 3}}
CONSTANTS = {
    "npu.npu_cross_entropy_loss": "weight",
    "npu.npu_softmax_cross_entropy_with_logits": "labels",
}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "cross_entropy_loss",
            lambda: {"target": int32(0, 5).long()},
            OfValues("target must be from 0 to 4, but got 5"),
        ),
        (
            "cross_entropy_loss",
            lambda: {"target": int32(0, -100).long()},
            OfValues("target must be from 0 to 4, but got -100"),
        ),
        ("cross_entropy_loss", lambda: {"ignore_index": 5}, "ignore_index must be below"),
        ("cross_entropy_loss", lambda: {"label_smoothing": 1.0}, "at least 0 and below 1"),
        ("cross_entropy_loss", lambda: {"label_smoothing": 0.1}, "a label_smoothing of 0"),
        ("cross_entropy_loss", lambda: {"weight": ones(5)}, "the default weight"),
        ("cross_entropy_loss", lambda: {"return_zloss": True}, "return_zloss is not implemented"),
        (
            "softmax_cross_entropy_with_logits",
            lambda: {"labels": half(1, 3)},
            "labels must have shape",
        ),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
