import pytest
import torch
import torch.nn.functional as F
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half

ops = torch.ops.mindiesd


def adaln():
    return call(half(2, 3, 16), half(2, 16), half(2, 16))


SAMPLES = {
    "mindiesd.adaln": adaln,
    "mindiesd.adaln_v2": adaln,
    "mindiesd.layernorm": lambda: call(half(3, 8), [8]),
}


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 8e-4), (torch.bfloat16, 6e-3), (torch.float32, 1e-5)]
)
@pytest.mark.parametrize("affine", [False, True])
def test_norms(affine, dtype, tolerance):
    x, scale, shift = (torch.randn(shape).to(dtype) for shape in [(2, 7, 33), (2, 33), (2, 1, 33)])
    parameters = [torch.randn(33), torch.randn(33).to(dtype)] if affine else [None, None]
    on_npu = [None if t is None else t.npu() for t in parameters]
    normal = F.layer_norm(
        x.double(), [33], *(None if t is None else t.double() for t in parameters), 0.1
    )
    statistics = (
        x.double().mean(-1, keepdim=True),
        (x.double().var(-1, correction=0, keepdim=True) + 0.1).rsqrt(),
    )
    modulated = normal * (1 + scale.double()[:, None]) + shift
    inputs = x.npu(), scale.npu(), shift.npu(), *on_npu, 0.1
    actual = [
        *ops.layernorm(x.npu(), [33], *on_npu, 0.1),
        *ops.adaln_v2(*inputs),
        ops.adaln(*inputs),
    ]
    for result, expected in zip(
        actual, [normal, *statistics, modulated, *statistics, modulated], strict=True
    ):
        assert (result.dtype, result.shape) == (dtype, expected.shape)
        error = result.cpu().double() - expected
        assert error.norm() <= tolerance * expected.norm()
        assert error.abs().max() <= 4 * tolerance * expected.abs().max()
    assert torch.equal(inputs[0].cpu(), x)


def test_opcheck_on_transposed_inputs():
    x = half(2, 2, 6, 8)
    torch.library.opcheck(ops.adaln.default, (x[0].transpose(0, 1), x[0, 0], x[0, 1]))
    torch.library.opcheck(ops.layernorm.default, (x.mT, [8, 6]))


@refusals(("name", "change", "message"), [
    ("mindiesd.adaln", lambda: {"scale": half(3, 16)}, "shape [2, 16] or [2, 1, 16]"),
    ("mindiesd.layernorm", lambda: {"normalized_shape": [3]}, "the shape of input must end in [3]"),
    ("mindiesd.layernorm", lambda: {"weight": half(3)}, "weight must have shape [8]"),
    ("mindiesd.layernorm", lambda: {"impl_mode": 3}, "impl_mode must be one of 0, 1, 2"),
])  # fmt: skip
def test_bad_input(name, change, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | change(), message)
