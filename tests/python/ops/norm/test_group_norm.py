import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import FP32, call, ones
from norm_reference import ATOL, assert_all_round, gradients, randoms, statistics
from refusals import assert_refuses, refusals
from samples import arguments_of, half, trained


def group_norm_swish(x, weight, bias, scale=1.0):
    grouped = x.reshape(len(x), 2, -1)
    mean, rstd = statistics(grouped, 2, 1e-5)
    y = ((grouped - mean) * rstd).view(x.shape) * weight[:, None, None] + bias[:, None, None]
    return y / (1 + torch.exp(-scale * y))


@every_float
def test_group_norms(tier, dtype):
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


def test_group_norm_swish_grad(tier):
    x, weight, bias, dy = randoms(FP32, (3, 6, 5, 7), 6, 6, (3, 6, 5, 7))
    _, mean, rstd = call(torch_npu.npu_group_norm_swish, x, 2, weight, bias)
    arguments = dy, x, 2, weight, bias, mean, rstd
    results = call(torch_npu.npu_group_norm_swish_grad, *arguments, [True] * 3, 1.5)
    assert_all_round(results, gradients(lambda *t: group_norm_swish(*t, 1.5), dy, x, weight, bias))
    on_npu = [t.npu() if torch.is_tensor(t) else t for t in arguments]
    masked = torch_npu.npu_group_norm_swish_grad(*on_npu, [False, True, False])
    assert [bool(t.isnan().all()) for t in masked] == [False, False, True]


def channels(count):
    return {"input": trained(ones(1, count)), "weight": ones(count), "bias": ones(count)}


@refusals(("name", "changes", "message"), [
    ("npu_group_norm_silu", lambda: {"group": 3}, "must divide the channels"),
    ("npu_group_norm_silu", lambda: {"eps": 0.0}, "eps must be above 0"),
    ("npu_group_norm_silu", lambda: {"input": ones(2, 4, 3)}, "weight must be float32"),
    ("npu_group_norm_swish", lambda: channels(4001) | {"num_groups": 1}, "at most 4000"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


def grouped(wrap=lambda tensor: tensor):
    return wrap(half(2, 4, 3)), 2, wrap(half(4)), wrap(half(4))


SAMPLES = {
    "npu.npu_group_norm_silu": lambda: samples.call(half(2, 4, 3), half(4), half(4), 2),
    "npu.npu_group_norm_swish": lambda: samples.call(*grouped(trained)),
    "npu.npu_group_norm_swish_grad": lambda: samples.call(
        half(2, 4, 3), *grouped(), half(2, 2), half(2, 2), [True] * 3
    ),
}
STATISTICS = {"npu.npu_group_norm_swish": {1, 2}}
