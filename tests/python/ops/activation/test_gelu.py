from functools import partial

import pytest
import samples
import torch
import torch.nn.functional as F
import torch_npu
from activation_reference import gelu
from float64_checks import assert_encodes, assert_rounds, check_with_gradients, every_float
from low_precision import HIF8, INT8, LARGEST, NEEDS_950, call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half, on_950, single, trained

FORMS = {
    "erf": (torch_npu.npu_gelu, F.gelu),
    "tanh": (partial(torch_npu.npu_gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "fast": (torch_npu.npu_fast_gelu, lambda x: x * torch.sigmoid(1.702 * x)),
}


@every_float
@pytest.mark.parametrize("form", FORMS)
def test_gelus(tier, dtype, form):
    for x in (
        torch.tensor(0.7),
        torch.randn(0, 3),
        torch.randn(37, 3).T,
        torch.linspace(-9, 9, 20011),
    ):
        check_with_gradients(*FORMS[form], x.to(dtype))


@every_float
def test_extreme_values(tier, dtype):
    x = torch.tensor([0, 100, -100, 6e4, -6e4, torch.inf, -torch.inf, torch.nan] * 9).to(dtype)
    for ours, exact in FORMS.values():
        assert_rounds(call(ours, x), exact(x.double()))


def test_views_aliases_and_a_broadcast_gradient():
    x = torch.randn(10, 7).T
    check_with_gradients(torch_npu.fast_gelu, FORMS["fast"][1], x)
    dy = torch.randn(10).half()
    exact = torch.ops.aten.gelu_backward(dy.double(), x.double())
    assert_rounds(call(torch.ops.npu.npu_gelu_backward, dy, x), exact)


@pytest.mark.parametrize(("code", "mode"), [(INT8, "rint"), (HIF8, "round")], ids=str)
def test_gelu_quant(ascend950, code, mode):
    x, scale, offset = torch.randn(5, 37).half(), torch.rand(37) * 30, torch.randn(1)
    options = {"input_scale": scale, "dst_type": code, "round_mode": mode}
    exact = gelu(x.double(), False) * scale
    codes, steps = call(torch_npu.npu_gelu_quant, x, **options)
    assert_rounds(steps, exact.abs().amax(1) / LARGEST[code])
    assert_encodes(codes, exact / steps[:, None], code)
    options |= {"input_scale": scale.npu(), "input_offset": offset.npu(), "quant_mode": "static"}
    codes, steps = torch_npu.npu_gelu_quant(x.npu(), **options)
    assert steps is None
    assert_encodes(codes, exact + offset, code)


@refusals(("name", "changes", "message"), [
    ("npu_gelu", lambda: {"approximate": "erf"}, "must be either none or tanh"),
    ("npu_fast_gelu", lambda: {"self": ones(*[1] * 9)}, "0 to 8 dimensions"),
    ("npu_fast_gelu_backward", lambda: {"grad": ones(3, 8)}, "grad must be float16"),
    ("npu_gelu_quant", dict, NEEDS_950),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


SAMPLES = {
    "npu.npu_gelu": lambda: samples.call(trained(half(3, 8)), approximate="tanh"),
    "npu.npu_gelu_backward": lambda: samples.call(half(3, 8), half(3, 8)),
    "npu.fast_gelu": lambda: samples.call(trained(half(3, 8))),
    "npu.npu_fast_gelu": lambda: samples.call(trained(half(3, 8))),
    "npu.npu_fast_gelu_backward": lambda: samples.call(half(3, 8), half(3, 8)),
    "npu.npu_gelu_quant": on_950(lambda: samples.call(half(3, 8), input_scale=single(8))),
}
