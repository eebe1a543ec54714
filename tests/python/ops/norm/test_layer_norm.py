import pytest
import samples
import torch
import torch_npu
from float64_checks import check_with_gradients, every_float
from low_precision import FP32, call, ones
from norm_reference import ATOL, assert_all_round, gradients, randoms, statistics
from refusals import assert_refuses, refusals
from samples import arguments_of, half, single, trained


def layer_norm(x, gamma, beta, epsilon):
    mean, rstd = statistics(x, tuple(range(-gamma.dim(), 0)), epsilon)
    return (x - mean) * rstd * gamma + beta


@every_float
def test_add_layer_norm(tier, dtype):
    check_with_gradients(
        lambda *inputs: torch_npu.npu_add_layer_norm(*inputs)[0],
        lambda x1, x2, gamma, beta: layer_norm(x1 + x2, gamma, beta, 1e-5),
        *randoms(dtype, (2, 3, 37), (2, 3, 37), 37, 37),
        atol=ATOL,
    )


@every_float
@pytest.mark.parametrize("results", [(0, 3), (3,)])
def test_the_sum_passes_its_gradient_on(tier, dtype, results):
    def ours(*inputs):
        outputs = torch_npu.npu_add_layer_norm(*inputs, 1e-5, True)
        return torch.stack([outputs[i] for i in results])

    def definition(x1, x2, gamma, beta):
        y = layer_norm(x1 + x2, gamma, beta, 1e-5)
        return torch.stack([y if i == 0 else x1 + x2 + 0 * y for i in results])

    inputs = randoms(dtype, (531, 19), (531, 19), 19, 19)
    check_with_gradients(ours, definition, *inputs, atol=4 * ATOL)


def test_add_layer_norm_of_two_dtypes_and_its_backward():
    x1, x2, gamma, beta, dy, dsum = randoms(FP32, (3, 37), (3, 37), 37, 37, (3, 37), (3, 37))
    x1 = x1.half()
    y, mean, rstd, total = call(torch_npu.npu_add_layer_norm, x1, x2, gamma, beta, 1e-5, True)
    exact = x1.double() + x2
    assert y.dtype == total.dtype == FP32
    assert_all_round((mean, rstd, total), (*statistics(exact, 1, 1e-5), exact))
    dx, dgamma, dbeta = gradients(lambda *t: layer_norm(*t, 1e-5), dy, exact, gamma, beta)
    results = call(torch_npu.npu_add_layer_norm_backward, dy, x1, x2, rstd, mean, gamma, dsum)
    assert_all_round(results, (dx + dsum, dx + dsum, dgamma, dbeta))


def test_an_alpha_beyond_float32_is_infinite():
    mean, _, y = call(torch_npu.npu_deep_norm, ones(2, 4), ones(2, 4), ones(4), ones(4), 1e39)
    assert not mean.isfinite().any() and y.isnan().all()


@every_float
def test_deep_norm(dtype):
    def definition(x, gx, beta, gamma):
        return layer_norm(0.3 * x + gx, gamma, beta, 1e-6)

    x, gx, beta, gamma, dy = randoms(dtype, (4, 3, 11), (4, 3, 11), (3, 11), (3, 11), (4, 3, 11))
    inputs = x, gx, beta, gamma
    check_with_gradients(lambda *t: torch_npu.npu_deep_norm(*t)[2], definition, *inputs, atol=ATOL)
    mean, rstd, _ = call(torch_npu.npu_deep_norm, *inputs)
    assert_all_round((mean, rstd), statistics(0.3 * x.double() + gx, (1, 2), 1e-6))
    results = call(torch_npu.npu_deep_norm_backward, dy, x, gx, gamma, mean, rstd)
    assert_all_round(results, gradients(definition, dy, *inputs))


@refusals(("name", "changes", "message"), [
    ("npu_add_layer_norm", lambda: {"x2": ones(8)}, "x2 must have shape"),
    ("npu_add_layer_norm", lambda: {"beta": half(5)}, "beta must have shape"),
    ("npu_deep_norm", lambda: {"gx": ones(3, 8)}, "gx must be float16"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


def added(**options):
    return samples.call(*map(trained, (half(3, 8), half(3, 8), half(8), half(8))), **options)


SAMPLES = {
    "npu.npu_add_layer_norm": lambda: added(additional_output=True),
    "npu.npu_add_layer_norm_backward": lambda: samples.call(
        *half(3, 3, 8), single(3, 1), single(3, 1), half(8), None
    ),
    "npu.npu_deep_norm": added,
    "npu.npu_deep_norm_backward": lambda: samples.call(
        *half(3, 3, 8), half(8), single(3, 1), single(3, 1)
    ),
}
STATISTICS = {"npu.npu_add_layer_norm": {1, 2}, "npu.npu_deep_norm": {0, 1}}
