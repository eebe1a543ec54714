import pytest
import samples
import torch
import torch_npu
from float64_checks import (
    assert_encodes,
    assert_microscales,
    assert_rounds,
    check_with_gradients,
    every_float,
)
from low_precision import (
    BF16,
    E2M1,
    E5M2,
    FP16,
    FP32,
    INT4,
    INT8,
    NEEDS_950,
    assert_refuses,
    call,
    ones,
)
from samples import half, on_950, single, trained

ATOL = 2e-5


def statistics(x, dims, epsilon):
    mean = x.mean(dims, keepdim=True)
    return mean, ((x - mean).square().mean(dims, keepdim=True) + epsilon) ** -0.5


def layer_norm(x, gamma, beta, epsilon):
    mean, rstd = statistics(x, tuple(range(-gamma.dim(), 0)), epsilon)
    return (x - mean) * rstd * gamma + beta


def group_norm_swish(x, weight, bias, scale=1.0):
    grouped = x.reshape(len(x), 2, -1)
    mean, rstd = statistics(grouped, 2, 1e-5)
    y = ((grouped - mean) * rstd).view(x.shape) * weight[:, None, None] + bias[:, None, None]
    return y / (1 + torch.exp(-scale * y))


def rms_norm(x, gamma):
    rstd = (x.double().square().mean(-1, keepdim=True) + 1e-6) ** -0.5
    return x * rstd * gamma, rstd


def randoms(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def gradients(definition, dy, *inputs):
    exact = [x.double().requires_grad_() for x in inputs]
    return torch.autograd.grad(definition(*exact), exact, dy.double())


def assert_all_round(results, expected):
    for actual, exact in zip(results, expected, strict=True):
        assert_rounds(actual, exact, ATOL)


@every_float
def test_add_layer_norm(dtype):
    check_with_gradients(
        lambda *inputs: torch_npu.npu_add_layer_norm(*inputs)[0],
        lambda x1, x2, gamma, beta: layer_norm(x1 + x2, gamma, beta, 1e-5),
        *randoms(dtype, (2, 3, 37), (2, 3, 37), 37, 37),
        atol=ATOL,
    )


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


@every_float
def test_group_norms(dtype):
    x, weight, bias = inputs = randoms(dtype, (3, 6, 5, 7), 6, 6)
    check_with_gradients(
        lambda x, *rest: torch_npu.npu_group_norm_swish(x, 2, *rest, swish_scale=1.5)[0],
        lambda *t: group_norm_swish(*t, 1.5),
        *inputs,
        atol=ATOL,
    )
    results = call(torch_npu.npu_group_norm_silu, x, weight.float(), bias.float(), 2)
    mean, rstd = statistics(x.double().view(3, 2, -1), 2, 1e-5)
    assert {result.dtype for result in results} == {dtype}
    assert_all_round(
        results, (group_norm_swish(x.double(), weight, bias), mean[..., 0], rstd[..., 0])
    )
    plain = call(torch_npu.npu_group_norm_silu, x, None, None, 2)[0]
    assert_rounds(plain, group_norm_swish(x.double(), torch.ones(6), torch.zeros(6)), ATOL)


def test_group_norm_swish_grad():
    x, weight, bias, dy = randoms(FP32, (3, 6, 5, 7), 6, 6, (3, 6, 5, 7))
    _, mean, rstd = call(torch_npu.npu_group_norm_swish, x, 2, weight, bias)
    arguments = dy, x, 2, weight, bias, mean, rstd
    results = call(torch_npu.npu_group_norm_swish_grad, *arguments, [True] * 3, 1.5)
    assert_all_round(results, gradients(lambda *t: group_norm_swish(*t, 1.5), dy, x, weight, bias))
    on_npu = [t.npu() if torch.is_tensor(t) else t for t in arguments]
    masked = torch_npu.npu_group_norm_swish_grad(*on_npu, [False, True, False])
    assert [bool(t.isnan().all()) for t in masked] == [False, False, True]


@every_float
def test_gemma_rms_norm(tier, dtype):
    x, gamma = randoms(dtype, (5, 77), 77)
    assert_all_round(call(torch_npu.npu_gemma_rms_norm, x, gamma), rms_norm(x, gamma.double() + 1))


def test_add_rms_norm_v2_writes_the_result_and_the_sum():
    x1, x2, gamma = randoms(BF16, (5, 77), (5, 77), 77)
    y, rstd = rms_norm(x1 + x2, gamma)
    expected = rstd, y, x1.double() + x2
    assert_all_round(call(torch_npu.npu_add_rms_norm_v2_functional, x1, x2, gamma), expected)
    first, second = x1.npu(), x2.npu()
    rstd = torch_npu.npu_add_rms_norm_v2(first, second, gamma.npu())
    assert_all_round((rstd, first, second), expected)


@pytest.mark.parametrize("code", [INT8, INT4], ids=str)
def test_rms_norm_quant(tier, code):
    x, gamma, beta = randoms(FP16, (5, 72), (1, 72), (1, 72))
    scale, offset = torch.tensor([0.25]).half(), torch.tensor([-2], dtype=INT8)
    codes = call(torch_npu.npu_rms_norm_quant, x, gamma, beta, scale, offset, dst_dtype=code)
    assert_encodes(codes, (rms_norm(x, gamma)[0] + beta) * 4 - 2, code)


@pytest.mark.parametrize("divide", [True, False])
def test_rms_norm_quant_v2(ascend950, divide):
    x, gamma, offset = randoms(FP32, (5, 37), 37, 37)
    scale = torch.rand(37) + 0.1
    y, exact_rstd = rms_norm(x, gamma)
    operator = torch_npu.npu_rms_norm_quant_v2
    codes, rstd = call(operator, x, gamma, scale, offset=offset, div_mode=divide, dst_dtype=E5M2)
    assert_encodes(codes, (y / scale if divide else y * scale) + offset, E5M2)
    assert rstd.shape == (0,)
    assert_rounds(operator(trained(x.npu()), gamma.npu(), scale.npu())[1], exact_rstd)


def test_rms_norms_to_mx(ascend950):
    x1, x2, gamma, beta = randoms(BF16, (5, 70), (5, 70), 70, 70)
    codes, scales, _ = call(torch_npu.npu_rms_norm_dynamic_mx_quant, x1, gamma.float())
    assert_microscales(codes, scales, rms_norm(x1, gamma)[0], E2M1)
    codes, total, scales, rstd = torch_npu.npu_add_rms_norm_dynamic_mx_quant(
        trained(x1.npu()), trained(x2.npu()), gamma.npu(), beta=beta.npu(), dst_type=E5M2
    )
    y, exact_rstd = rms_norm(x1.double() + x2, gamma)
    assert_microscales(codes.detach(), scales, y + beta, E5M2)
    assert_all_round((total, rstd), (x1.double() + x2, exact_rstd))


def test_bad_input():
    x, row = ones(2, 6), ones(6)
    added = {"x1": x, "x2": x, "gamma": row, "beta": row}
    assert_refuses("npu_add_layer_norm", added | {"x2": row}, "x2 must have shape")
    assert_refuses("npu_add_layer_norm", added | {"beta": ones(5)}, "beta must have shape")
    grouped = {"input": x, "weight": row, "bias": row, "group": 2}
    assert_refuses("npu_group_norm_silu", grouped | {"group": 4}, "must divide the channels")
    assert_refuses("npu_group_norm_silu", grouped | {"eps": 0.0}, "eps must be above 0")
    assert_refuses(
        "npu_group_norm_silu", grouped | {"weight": row.half()}, "weight must be float32"
    )
    many = {"input": trained(ones(1, 4001)), "num_groups": 1, "weight": ones(4001)}
    assert_refuses("npu_group_norm_swish", many | {"bias": ones(4001)}, "at most 4000")
    assert_refuses("npu_gemma_rms_norm", {"self": x, "gamma": row.half()}, "gamma must be float32")
    quantized = {"x": x, "gamma": row, "beta": row, "scale": ones(1), "offset": ones(1, dtype=INT8)}
    assert_refuses("npu_rms_norm_quant", quantized, "x must be float16 or bfloat16")
    assert_refuses("npu_rms_norm_quant_v2", quantized, NEEDS_950)


def added(*more, wrap=lambda tensor: tensor, **options):
    return samples.call(*map(wrap, (half(3, 8), half(3, 8), half(8), *more)), **options)


def grouped(wrap=lambda tensor: tensor):
    return wrap(half(2, 4, 3)), 2, wrap(half(4)), wrap(half(4))


SAMPLES = {
    "npu.npu_add_layer_norm": lambda: added(half(8), wrap=trained, additional_output=True),
    "npu.npu_add_layer_norm_backward": lambda: samples.call(
        *half(3, 3, 8), single(3, 1), single(3, 1), half(8), None
    ),
    "npu.npu_deep_norm": lambda: added(half(8), wrap=trained),
    "npu.npu_deep_norm_backward": lambda: samples.call(
        *half(3, 3, 8), half(8), single(3, 1), single(3, 1)
    ),
    "npu.npu_group_norm_silu": lambda: samples.call(half(2, 4, 3), half(4), half(4), 2),
    "npu.npu_group_norm_swish": lambda: samples.call(*grouped(trained)),
    "npu.npu_group_norm_swish_grad": lambda: samples.call(
        half(2, 4, 3), *grouped(), half(2, 2), half(2, 2), [True] * 3
    ),
    "npu.npu_gemma_rms_norm": lambda: samples.call(half(3, 8), half(8)),
    "npu.npu_add_rms_norm_v2": added,
    "npu.npu_add_rms_norm_v2_functional": added,
    "npu.npu_rms_norm_quant": lambda: samples.call(
        half(3, 8), half(8), half(8), single(1).half(), samples.int8(1)
    ),
    "npu.npu_rms_norm_quant_v2": on_950(lambda: samples.call(half(3, 8), half(8), single(8))),
    "npu.npu_rms_norm_dynamic_mx_quant": on_950(lambda: samples.call(half(3, 8), half(8))),
    "npu.npu_add_rms_norm_dynamic_mx_quant": on_950(lambda: added()),
}
