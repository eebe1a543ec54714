import pytest
import samples
import torch
import torch.nn.functional as F
import torch_npu
from activation_reference import gelu, halves
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half, trained


@every_float
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 74), {}),
        ((2, 6, 37), {"dim": 1, "approximate": 0}),
        ((2,), {"activate_left": True}),
        ((0, 4), {}),
    ],
)
def test_values_and_gradients(tier, dtype, shape, options):
    def exact(x):
        value, gate = x.chunk(2, options.get("dim", -1))[:: -1 if "activate_left" in options else 1]
        gate = F.gelu(gate, approximate=("none", "tanh")[options.get("approximate", 1)])
        return value * gate, gate

    x = (2 * torch.randn(shape)).to(dtype)
    check_with_gradients(
        lambda x: torch_npu.npu_geglu(x, **options)[0], lambda x: exact(x)[0], x, atol=1e-5
    )
    gate = torch_npu.npu_geglu(x.npu().requires_grad_(), **options)[1]
    assert not gate.requires_grad
    assert_rounds(gate, exact(x.double())[1])


@pytest.mark.parametrize(("dim", "tanh", "left"), [(-1, 1, False), (0, 0, True)])
def test_geglu_grad(tier, dim, tanh, left):
    x = torch.randn(6, 38)
    y, activated = call(torch_npu.npu_geglu, x, dim, tanh, left)
    wide, dy = x.double().requires_grad_(), torch.randn(y.shape)
    gate, linear = halves(wide, left, dim)
    (gelu(gate, tanh) * linear).backward(dy.double())
    assert_rounds(call(torch_npu.npu_geglu_grad, dy, x, activated, dim, tanh, left), wide.grad)


@every_float
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_mul(tier, dtype, form):
    x = torch.randn(3, 5, 38).to(dtype)
    gate, linear = x.double().chunk(2, -1)
    y = call(torch_npu.npu_gelu_mul, x, approximate=form)
    assert_rounds(y, gelu(gate, form == "tanh") * linear)


@refusals(("name", "changes", "message"), [
    ("npu_geglu", lambda: {"self": half(3)}, "must have an even size"),
    ("npu_geglu", lambda: {"dim": 2}, "dim must be from -2 to 1"),
    ("npu_geglu", lambda: {"approximate": 2}, "approximate must be one of 0, 1"),
    ("npu_gelu_mul", lambda: {"input": ones(1, 1026)}, "at most 1024 elements"),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


SAMPLES = {
    "npu.npu_geglu": lambda: samples.call(trained(half(3, 8))),
    "npu.npu_geglu_grad": lambda: samples.call(half(3, 4), half(3, 8), half(3, 4)),
    "npu.npu_gelu_mul": lambda: samples.call(half(3, 8)),
}
STATISTICS = {"npu.npu_geglu": {1}}
