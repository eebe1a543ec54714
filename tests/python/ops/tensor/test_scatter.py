import itertools
from contextlib import nullcontext

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, every_float
from low_precision import BF16, FP16, INT8, INT32, assert_refuses, call, ones, refusals, rounded
from torch_npu import npu_apply_adam_w, npu_scatter_nd_update, npu_scatter_nd_update_

from foothill import HazardWarning


@pytest.mark.parametrize("dtype", [BF16, INT8, torch.bool], ids=str)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_scatter(dtype, axes):
    x = torch.randint(3, (6, 5, 4)).to(dtype).permute(2, 1, 0)
    indices = torch.tensor([[[3, 0, 5], [0, 4, 1]], [[1, 1, 0], [2, 4, 5]]], dtype=INT32)[
        ..., :axes
    ]
    updates = torch.randint(9, (2, 2, *x.shape[axes:])).to(dtype)
    expected = x.clone()
    for index, update in zip(indices.flatten(0, 1).tolist(), updates.flatten(0, 1), strict=True):
        expected[tuple(index)] = update
    assert torch.equal(call(npu_scatter_nd_update, x, indices, updates), expected)
    cache = x.npu()
    npu_scatter_nd_update(cache, indices.npu(), updates.npu())
    assert torch.equal(cache.cpu(), x)
    version = cache._version
    assert npu_scatter_nd_update_(cache, indices.npu(), updates.npu()) is cache
    assert torch.equal(cache.cpu(), expected) and cache._version > version


@refusals([
    (lambda: {"indices": torch.tensor([[0], [3]]).npu()}, "from 0 to 2, but got 3 at position 1"),
    (lambda: {"indices": torch.tensor([[0], [-1]]).npu()}, "from 0 to 2, but got -1"),
    (lambda: {"indices": ones(2, dtype=INT32)}, "indices must have 2 to 8 dimensions"),
    (lambda: {"indices": ones(2, 3, dtype=INT32)}, "from 1 to the rank of self, 2, but got 3"),
    (lambda: {"updates": ones(1, 4)}, "updates must have shape [2, 4]"),
    (lambda: {"updates": ones(2, 4, dtype=FP16)}, "updates, like self, must be float32"),
])  # fmt: skip
def test_a_bad_scatter_writes_nothing(changes, message):
    cache = torch.zeros(3, 4).npu()
    arguments = {"self": cache, "indices": ones(2, 1, dtype=INT32), "updates": ones(2, 4)}
    assert_refuses("npu_scatter_nd_update_", arguments | changes(), message)
    assert not cache.any()


@pytest.mark.parametrize("indices", [[3, 0], [[2, 3], [0, 1]]])
@pytest.mark.parametrize("axis", [1, -2, 3])
def test_scatter_update(indices, axis):
    x = torch.randint(9, (3, 5, 6, 7), dtype=INT32)
    updates = -torch.randint_like(x, 1, 9)[:2].narrow(axis, 0, 2)
    expected = x.clone()
    for position in itertools.product(*map(range, updates.shape)):
        index, moved = indices[position[0]], list(position)
        moved[0], start = index if isinstance(index, list) else (position[0], index)
        moved[axis] += start
        expected[tuple(moved)] = updates[position]
    indices = torch.tensor(indices)
    assert torch.equal(call(torch_npu.scatter_update, x, indices, updates, axis), expected)
    cache = x.npu()
    assert torch_npu.scatter_update_(cache, indices.npu(), updates.npu(), axis) is cache
    assert torch.equal(cache.cpu(), expected)


@refusals([
    (lambda: {"indices": samples.int32(0, 3)}, "from 0 to 2 along axis, but got 3"),
    (lambda: {"indices": samples.int32([0, 0], [3, 0])}, "an update is for entry 3"),
    (lambda: {"updates": ones(2, 5)}, "updates must have shape [2, 4]"),
    (lambda: {"axis": 0}, "axis must not be the first"),
])  # fmt: skip
def test_a_bad_scatter_update_writes_nothing(changes, message):
    cache = torch.zeros(3, 4).npu()
    arguments = {"self": cache, "indices": samples.int32(0, 1), "updates": ones(2, 2), "axis": 1}
    assert_refuses("scatter_update_", arguments | changes(), message)
    assert not cache.any()


def test_quant_scatter():
    updates, zeros = (40 * torch.randn(2, 1, 16)).half(), torch.randint(-9, 9, (16,), dtype=INT32)
    scales = 2.0 ** torch.randint(-2, 2, (1, 1, 16))
    cache = torch.ones(2, 3, 16, dtype=INT8)
    expected = cache.clone()
    expected[[0, 1], [2, 0]] = rounded(updates.double() / scales + zeros, INT8)[:, 0].to(INT8)
    arguments = torch.tensor([2, 0], dtype=INT32), updates, scales, zeros
    assert torch.equal(call(torch_npu.npu_quant_scatter, cache, *arguments), expected)
    cache = cache.npu()
    torch_npu.npu_quant_scatter_(cache, *(tensor.npu() for tensor in arguments))
    assert torch.equal(cache.cpu(), expected)


def test_scatter_list():
    caches = [torch.zeros(3, 1).npu() for _ in range(3)]
    updates = torch.arange(1.0, 7).view(3, 2, 1).npu()
    arguments = samples.int32(1, 9, 0), updates, samples.int32(1, 0, 1).byte()
    expected = [[0, 1, 2], [0, 0, 0], [5, 6, 0]]
    assert torch.cat(torch_npu.npu_scatter_list(caches, *arguments), 1).T.tolist() == expected
    with pytest.raises(RuntimeError, match="from 0 to 1 along axis, but got 9"):
        torch_npu.npu_scatter_list_(caches, *arguments[:2])
    assert not torch.cat(caches).any()
    torch_npu.npu_scatter_list_(caches, *arguments)
    assert torch.cat(caches, 1).T.tolist() == expected


def as_dtype(dtype, *numbers):
    """Upstream hands an optimiser's numbers to the chip in the dtype of the parameter."""
    return torch.tensor(numbers).to(dtype).tolist()


@every_float
@pytest.mark.parametrize("option", [False, True])
@pytest.mark.parametrize("bert", [False, True])
def test_other_adams(dtype, option, bert):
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
def test_adam_w_takes_the_step_of_pytorchs(dtype, maximize, amsgrad):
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


def test_bad_input_to_adam_w():
    start, out = (*[0.5] * 7, ones(3)), (ones(3), ones(3), ones(3))
    with pytest.raises(RuntimeError, match="missing value for argument 'out'"):
        npu_apply_adam_w(*start, None, False, False)
    with pytest.raises(RuntimeError, match=r"v must have shape \[3\]"):
        npu_apply_adam_w(*start, None, False, False, out=(*out[:2], ones(1)))
    with pytest.raises(RuntimeError, match="max_grad_norm input must be entered"):
        npu_apply_adam_w(*start, None, True, False, out=out)
    with pytest.raises(RuntimeError, match=r"must not share memory, but out\[1\] and out\[2\]"):
        npu_apply_adam_w(*start, None, False, False, out=(*out[:2], out[1]))
    assert all(tensor.eq(1).all() for tensor in out)


def scatter_sample():
    return samples.call(samples.half(3, 4), samples.int32([2], [0]), samples.half(2, 4))


def update_sample():
    return samples.call(samples.half(2, 3, 4), samples.int32(2, 0), samples.half(2, 1, 4), 1)


def quant_sample():
    updates = samples.half(2, 1, 16)
    return samples.call(samples.int8(2, 3, 16), samples.int32(2, 0), updates, samples.single(16))


def list_sample():
    caches = [samples.half(3, 4), samples.half(3, 4)]
    return samples.call(caches, samples.int32(2, 0), samples.half(2, 1, 4))


def adam_sample(before, *after):
    grad, *out = (samples.single(4) for _ in range(4))
    return samples.call(*[0.5] * before, grad, *after, out=out)


def adam_w_sample():
    grad, *state = (samples.single(4) for _ in range(4))
    return samples.call(*[0.5] * 7, grad, None, False, False, out=state)


SAMPLES = {
    "npu.npu_apply_adam_w.out": adam_w_sample,
    "npu.scatter_update": update_sample,
    "npu.scatter_update_": update_sample,
    "npu.npu_quant_scatter": quant_sample,
    "npu.npu_quant_scatter_": quant_sample,
    "npu.npu_scatter_list": list_sample,
    "npu.npu_scatter_list_": list_sample,
    "npu.npu_apply_adam.out": lambda: adam_sample(6, False, True),
    "npu.npu_bert_apply_adam.out": lambda: adam_sample(4, 1, 2, 0.1),
    "npu.npu_scatter_nd_update": scatter_sample,
    "npu.npu_scatter_nd_update_": scatter_sample,
}
