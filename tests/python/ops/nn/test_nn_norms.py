import math

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, every_float
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half, int32, single, trained


@every_float
def test_layer_norm(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(2, 3, 7), (3, 7), (3, 7)])
    centred = x.double() - x.double().mean((1, 2), keepdim=True)
    plain = centred / (centred.square().mean((1, 2), keepdim=True) + 0.1).sqrt()
    assert_rounds(call(torch_npu.npu_layer_norm_eval, x, [3, 7], eps=0.1), plain)
    scaled = call(torch_npu.npu_layer_norm_eval, x, [3, 7], weight, bias, 0.1)
    assert_rounds(scaled, plain * weight + bias)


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


@every_float
@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_renorm_backward(dtype, p):
    x, grad = torch.randn(2, 3, 4, 5).to(dtype)
    x[:, 0] /= 4096
    x[:, 1], x[0, 2, 0] = 0, 0
    exact = trained(x.double())
    exact.renorm(p, 1, 0.8).backward(grad.double())
    assert_rounds(call(torch_npu.npu_renorm_backward, grad, x, p, -2, 0.8), exact.grad)


SAMPLES = {
    "npu.npu_layer_norm_eval": lambda: samples.call(half(3, 4), [4], half(4)),
    "npu.batch_norm_reduce": lambda: samples.call(half(2, 3, 2, 2), 0.1),
    "npu.batch_norm_gather_stats_update": lambda: samples.call(
        half(2, 3), single(2, 3), single(2, 3), single(3), single(3), 0.1, 0.1, int32(4, 5)
    ),
    "npu.npu_renorm_backward": lambda: samples.call(half(2, 3), half(2, 3), 2, 0, 0.5),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("npu_layer_norm_eval", lambda: {"normalized_shape": [3]}, "must be the last sizes"),
        ("batch_norm_reduce", lambda: {"input": half(8)}, "has no channels"),
        ("batch_norm_gather_stats_update", lambda: {"running_var": ones(2)}, "must have shape [3]"),
        ("npu_renorm_backward", lambda: {"p": 0}, "p must be positive"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
