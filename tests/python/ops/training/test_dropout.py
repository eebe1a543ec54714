import math

import numpy as np
import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import FP16, INT32, UINT8, call, ones
from samples import half, int32, single, trained
from torch.testing import assert_close
from torch_npu.contrib.function import npu_functional
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath

from foothill import HazardWarning
from foothill._torch_npu import contrib


def flags(mask, like):
    bits = np.unpackbits(mask.cpu().numpy(), bitorder="little")
    return torch.tensor(bits[: like.numel()]).view(like.shape)


@every_float
def test_dropout_follows_its_mask(dtype):
    x = torch.randn(101, 37).to(dtype).npu().T.requires_grad_()
    y, mask = torch_npu._npu_dropout(x, 0.3)
    kept = flags(mask, x)
    assert mask.shape == (480,) and abs(kept.double().mean() - 0.7) < 0.03
    assert_rounds(y, x.cpu().double() * kept / 0.7)
    y.backward(torch.ones_like(y))
    assert_rounds(x.grad, kept.double() / 0.7)
    again, same_mask = torch_npu.npu_dropout_do_mask(x, mask, 0.3)
    assert torch.equal(again, y) and torch.equal(same_mask, mask)


def test_masks_follow_the_seed():
    def draw():
        return torch_npu.npu_dropout_gen_mask([50, 61], 0.25, device="npu")

    first, second = draw(), draw()
    torch.manual_seed(0)
    assert torch.equal(first, draw()) and not torch.equal(first, second)
    assert abs(flags(first, torch.empty(50, 61)).double().mean() - 0.75) < 0.03


@pytest.mark.parametrize("p", [0, 0.75, 1])
def test_dropout_with_byte_mask(p):
    layer, x = DropoutWithByteMask(p), ones(4000).requires_grad_()
    y = layer(x)
    y.sum().backward()
    assert set(y.tolist()) == {0: {1}, 0.75: {0, 4}, 1: {0}}[p] and torch.equal(x.grad, y)
    assert abs(y.eq(0).float().mean() - p) < 0.03
    assert layer.eval()(x) is x
    with pytest.raises(ValueError, match="inplace"):
        npu_functional.dropout_with_byte_mask(x, inplace=True)


def test_drop_path_drops_whole_samples_once_enabled(monkeypatch):
    monkeypatch.setattr(contrib, "_masks", contrib._Masks())
    layer, x = NpuDropPath(0.5), ones(40, 1, 2)
    with pytest.warns(HazardWarning, match="enable_droppath_ensemble"):
        assert layer(x) is x
    NpuDropPath.enable_droppath_ensemble(layer)
    assert {tuple(row) for [row] in layer(x).tolist()} == {(0, 0), (2, 2)}
    assert NpuDropPath(0.5)(x) is x
    new_shape = x[1:]
    assert layer(new_shape) is new_shape and not layer(new_shape).all()
    assert layer.eval()(x) is x


def test_add_softmax_dropout():
    ours = [trained(x) for x in torch.randn(2, 4, 8, 128, 128).npu()]
    a, b = (trained(x.detach().cpu().double()) for x in ours)
    mask, softmax, y = torch_npu.npu_dropout_with_add_softmax(*ours, 0.5, 0.2, -1)
    powers = (a / 2 + b).exp()
    exact = powers / powers.sum(-1, keepdim=True)
    dropped = exact * mask.cpu().view(a.shape) / 0.8
    assert abs(mask.float().mean() - 0.8) < 0.01
    y.square().sum().backward()
    dropped.square().sum().backward()
    for pair in [(softmax, exact), (y, dropped), (ours[0].grad, a.grad), (ours[1].grad, b.grad)]:
        assert_rounds(*pair)


@every_float
def test_cross_entropy_with_logits(dtype):
    labels = torch.tensor([[0.25, 0, 0.75], [0, 1, 0]])
    check_with_gradients(
        lambda x: torch_npu.npu_softmax_cross_entropy_with_logits(x, labels.to(x)),
        lambda x: -(labels * (x.exp() / x.exp().sum(1, keepdim=True)).log()).sum(1),
        torch.randn(2, 3).to(dtype),
    )


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_two_ranks_make_up_the_cross_entropy(keeps_logits):
    # Logits of small integers over 16 are exact in float16.
    x, weight = (torch.randint(-4, 5, (rows, 9)).half() / 4 for rows in (13, 260))
    target, grad = torch.randint(260, (13,), dtype=INT32), torch.randn(13)
    target[:2] = torch.tensor([129, 130])
    exact = [trained(x.double()), trained(weight.double())]
    loss = torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, target.long(), reduction="none")
    loss.backward(grad.double())

    x, weights, target, grad = x.npu(), weight.npu().chunk(2), target.npu(), grad.npu()
    parts = [
        torch_npu.npu_fused_linear_online_max_sum(x, w, target, at, at + 129, keeps_logits)
        for w, at in zip(weights, (0, 130), strict=True)
    ]
    assert flags(parts[0][3], torch.empty(16)).tolist() == [*(target >= 130).tolist(), 1, 1, 1]
    most = torch.maximum(parts[0][0], parts[1][0])
    total = sum(part[1] * (part[0] - most).exp() for part in parts)
    predicted = torch.where(target < 130, *(part[2] + part[0] - most for part in parts))
    of_x = 0
    for part, w, expected in zip(parts, weights, exact[1].grad.chunk(2), strict=True):
        ours, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
            most, total, predicted, vocab_parallel_logits=part[5]
        )
        assert (softmax is not None) == keeps_logits
        saved = (None, None, softmax) if keeps_logits else (most, total)
        gradients = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
            grad, x, w, part[3], part[4], 0.0, *saved
        )
        assert_rounds(ours, loss)
        assert_rounds(gradients[1], expected)
        of_x += gradients[0].cpu().double()
    assert_close(of_x, exact[0].grad, rtol=0, atol=3e-3)


@every_float
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_renorm_backward(dtype, p):
    x, grad = torch.randn(2, 3, 4, 5).to(dtype)
    x[:, 0] /= 4096
    x[:, 1], x[0, 2, 0] = 0, 0
    exact = trained(x.double())
    exact.renorm(p, 1, 0.8).backward(grad.double())
    assert_rounds(call(torch_npu.npu_renorm_backward, grad, x, p, -2, 0.8), exact.grad)


def test_ranks_make_up_the_statistics_of_a_batch():
    batch = torch.randn(7, 3, 2, 5)
    sums = zip(*(call(torch_npu.batch_norm_reduce, part, 0.1) for part in batch.split(4)))  # noqa: B905
    running = ones(3), ones(3)
    mean, invstd = torch_npu.batch_norm_gather_stats_update(
        batch.npu(), *(torch.stack(each).npu() for each in sums), *running, 0.25, 0.1, int32(40, 30)
    )
    variance, exact = torch.var_mean(batch.double(), (0, 2, 3), correction=0)
    assert_rounds(mean, exact)
    assert_rounds(invstd, (variance + 0.1) ** -0.5)
    assert_rounds(torch.stack(running), 0.75 + torch.stack([exact, variance]) / 4)


@pytest.mark.parametrize("keeps_logits", [False, True])
def test_cross_entropy_over_ragged_tiles(keeps_logits):
    x, weight = (torch.randint(-4, 5, (rows, 9)).half() / 4 for rows in (515, 1030))
    target, grad = torch.randint(1030, (515,)), torch.randn(515) / 16
    target[:4] = torch.tensor([0, 511, 512, 1029])
    exact = [trained(x.double()), trained(weight.double())]
    logits = exact[0] @ exact[1].T
    loss = torch.nn.functional.cross_entropy(logits, target, reduction="none")
    loss.backward(grad.double())

    operands = x.npu(), weight.npu()
    *statistics, mask, local, kept = torch_npu.npu_fused_linear_online_max_sum(
        *operands, target.npu(), 0, 1029, keeps_logits
    )
    ours, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
        *statistics, vocab_parallel_logits=kept
    )
    saved = (None, None, softmax) if keeps_logits else statistics[:2]
    gradients = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
        grad.npu(), *operands, mask, local, 0.0, *saved
    )
    assert_rounds(ours, loss)
    assert not keeps_logits or torch.equal(kept.cpu().double(), logits)
    for gradient, leaf in zip(gradients, exact, strict=True):
        assert_rounds(gradient, leaf.grad)


def test_neither_pass_of_the_cross_entropy_holds_all_logits():
    """They would take 32 MiB in float16. Reserved memory counts workspaces too."""
    x, weight, grad = half(2048, 8), half(8192, 8), single(2048)
    target = torch.zeros(2048, dtype=INT32).npu()
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_reserved()
    most, total, _, mask, local, _ = torch_npu.npu_fused_linear_online_max_sum(
        x, weight, target, 0, 8191
    )
    torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward(
        grad, x, weight, mask, local, 0.0, most, total
    )
    assert torch.npu.max_memory_reserved() - before < 8 * 2**20


def test_refusals():
    x, byte = half(2, 8), ones(1, dtype=UINT8)
    backward = "npu_fused_linear_cross_entropy_loss_with_max_sum_backward"
    for name, arguments, message in [
        ("_npu_dropout", (x, 1.5), "between 0 and 1"),
        ("_npu_dropout", (x.int(), 0.5), "self must be float32"),
        ("npu_dropout_gen_mask", ([3], 0.5), "device must be an npu"),
        ("npu_dropout_do_mask", (x, byte, 0.5), "a bit for each of 16 elements"),
        ("npu_dropout_with_add_softmax", (*ones(2, 4, 8, 2, 2), 1, 0.5, -1), "128, 256"),
        ("npu_softmax_cross_entropy_with_logits", (x, x[:1]), "labels must have shape"),
        ("npu_fused_linear_online_max_sum", (x, x, int32(0, 2), 0, 2), "from 0 to 1, but got 2"),
        (backward, (ones(2), x, x, byte, int32(0, 0)), "at least 128 rows"),
        (backward, (ones(2), x, half(128, 8), byte, int32(0, 128)), "from 0 to 127"),
        (backward, (ones(2), x, half(128, 8), byte, int32(0, 0)), "must be a tensor"),
        ("npu_renorm_backward", (x, x, 0, 0, 1), "p must be positive"),
        ("batch_norm_reduce", (x[0], 0.1), "has no channels"),
    ]:
        with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
            getattr(torch_npu, name)(*arguments)


SAMPLES = {
    "npu._npu_dropout": lambda: samples.call(trained(half(3, 4)), 0.5),
    "npu.npu_dropout_gen_mask": lambda: samples.call([3, 4], 0.5, device=torch.device("npu")),
    "npu.npu_dropout_do_mask": lambda: samples.call(
        trained(half(3, 4)), ones(16, dtype=UINT8), 0.5
    ),
    "npu.dropout_with_byte_mask": lambda: samples.call(trained(half(3, 4)), 0.5, True),
    "npu.npu_dropout_with_add_softmax": lambda: samples.call(
        *(ones(128, dtype=FP16).repeat(4, 8, 128, 1) for _ in range(2)), 0.5, 0.5, -1
    ),
    "npu.npu_softmax_cross_entropy_with_logits": lambda: samples.call(
        trained(half(2, 3)), half(2, 3)
    ),
    "npu.npu_fused_linear_online_max_sum": lambda: samples.call(
        half(2, 4), half(3, 4), int32(1, 7), 0, 2, True
    ),
    "npu.npu_fused_cross_entropy_loss_with_max_sum": lambda: samples.call(
        single(2), single(2), single(2), vocab_parallel_logits=half(2, 3)
    ),
    "npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward": lambda: samples.call(
        single(2), half(2, 4), half(128, 4), ones(1, dtype=UINT8), int32(0, 5), 0, *single(2, 2)
    ),
    "npu.npu_renorm_backward": lambda: samples.call(half(2, 3), half(2, 3), 2, 0, 0.5),
    "npu.batch_norm_reduce": lambda: samples.call(half(2, 3, 2, 2), 0.1),
    "npu.batch_norm_gather_stats_update": lambda: samples.call(
        half(2, 3), single(2, 3), single(2, 3), single(3), single(3), 0.1, 0.1, int32(4, 5)
    ),
}
