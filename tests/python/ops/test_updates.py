import pytest
import samples
import torch
from float64_checks import assert_rounds, every_float
from low_precision import BF16, FP16, INT8, INT32, assert_refuses, call, ones, refusals
from torch_npu import npu_apply_adam_w, npu_scatter_nd_update, npu_scatter_nd_update_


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


@every_float
@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_takes_the_step_of_pytorchs(dtype, maximize):
    var, m, grad = torch.randn(3, 7, 11).to(dtype)
    v = torch.rand(11, 7).to(dtype).T
    exact = var.double()
    exact.grad = grad.double()
    peer = torch.optim.AdamW([exact], 0.1, (0.9, 0.99), 1e-3, 0.2, maximize=maximize)
    peer.state[exact] = {"step": torch.tensor(2.0), "exp_avg": m.double(), "exp_avg_sq": v.double()}
    peer.step()
    out = var.npu().requires_grad_(), m.npu(), v.npu()
    settings = 0.9**2, 0.99**2, 0.1, 0.2, 0.9, 0.99, 1e-3
    results = npu_apply_adam_w(*settings, grad.npu(), None, False, maximize, out=out)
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
    with pytest.raises(NotImplementedError, match="amsgrad"):
        npu_apply_adam_w(*start, ones(3), True, False, out=out)
    assert all(tensor.eq(1).all() for tensor in out)


def scatter_sample():
    return samples.call(samples.half(3, 4), samples.int32([2], [0]), samples.half(2, 4))


SAMPLES = {
    "npu.npu_scatter_nd_update": scatter_sample,
    "npu.npu_scatter_nd_update_": scatter_sample,
}
