import pytest
import samples
import torch
import torch.nn.functional as F
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float

SAMPLES = {"npu.npu_geglu": lambda: samples.call(samples.trained(samples.half(3, 8)))}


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
def test_values_and_gradients(dtype, shape, options):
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


@pytest.mark.parametrize(
    ("size", "options", "phrase"),
    [(3, {}, "even size"), (4, {"dim": 1}, "dim"), (4, {"approximate": 2}, "approximate")],
)
def test_refusals(size, options, phrase):
    with pytest.raises((IndexError, RuntimeError), match=f"npu_geglu: .*{phrase}"):
        torch_npu.npu_geglu(samples.half(size), **options)
