"""Tensors of more than 2^31 elements: `pytest --large`. It needs 11 GB of memory.

A large input repeats a small one, so its result must repeat that one's, which other tests check.
The period is no power of two, so an index that wraps around lands on different values.
"""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

ROWS, WIDTH, REPEATS = 61, 4104, 8600
FP16, INT8 = torch.float16, torch.int8
NZ = torch_npu.Format.FRACTAL_NZ


@pytest.fixture(autouse=True)
def _only_when_asked(request):
    if not request.config.getoption("--large"):
        pytest.skip("needs --large")
    yield
    torch.npu.empty_cache()


def integers(*shape, dtype=FP16):
    """The same at each call, and so small that sums of products are exact in float32."""
    generator = torch.Generator().manual_seed(len(shape))
    return torch.randint(-3, 4, shape, generator=generator).to("npu", dtype)


def scales(size, dtype=torch.float32):
    return (integers(size) / 64 + 0.25).to(dtype)


def check(function, dtype=FP16):
    small = integers(ROWS, WIDTH, dtype=dtype)
    large = small.repeat(REPEATS, 1)
    assert large.numel() > 2**31
    expected, result = function(small), function(large)
    del large
    assert result.numel() == REPEATS * expected.numel()
    periods = result.view(REPEATS, -1)
    assert torch.equal(periods, expected.reshape(1, -1).expand_as(periods))


def attention(x):
    keys = x.view(-1, 1, 57, 72)
    return F.scaled_dot_product_attention(keys[:, :, :1], keys, keys)


def rotary(x):
    angles = scales(72, FP16).view(1, 1, 1, 72)
    return torch_npu.npu_rotary_mul(x.view(1, -1, 57, 72), angles, angles)


def rms_norm_gradient(x):
    rstd = x[:, :1].float() / 8
    return torch.ops.npu.npu_rms_norm_backward(x, x, scales(WIDTH, FP16), rstd)[0]


OF_FLOATS = {
    "clone": torch.clone,
    "to_host": torch.Tensor.cpu,
    "strided_copy": lambda x: x[:, 1:].contiguous(),
    "cast": lambda x: x.bfloat16(),
    "format_cast": lambda x: torch_npu.npu_format_cast(x, NZ),
    "dynamic_quant": lambda x: torch_npu.npu_dynamic_quant(x)[0],
    "quantize": lambda x: torch_npu.npu_quantize(x, scales(WIDTH), None, torch.qint8),
    "rms_norm": lambda x: torch_npu.npu_rms_norm(x, scales(WIDTH, FP16))[0],
    "rms_norm_of_one_row": lambda x: torch_npu.npu_rms_norm(x.view(-1), x.view(-1))[0],
    "rms_norm_gradient": rms_norm_gradient,
    "gelu_of_one_row": lambda x: torch_npu.npu_gelu(x.view(-1)),
    "swiglu": torch_npu.npu_swiglu,
    "rotary": rotary,
    "attention": attention,
    "matmul_left": lambda x: x @ integers(WIDTH, 8),
    "matmul_right": lambda x: F.linear(integers(5, WIDTH), x).T.contiguous(),
    "matmul_right_of_one_row": lambda x: F.linear(integers(1, WIDTH), x),
    "matmul_out": lambda x: x[:, :3] @ integers(3, WIDTH),
}


def quant_matmul(x, weight):
    return torch_npu.npu_quant_matmul(x, weight, scales(1), output_dtype=FP16)


OF_CODES = {
    "anti_quant": lambda x: torch_npu.npu_anti_quant(x, scales(WIDTH)),
    "matmul_left": lambda x: quant_matmul(x, integers(WIDTH, 8, dtype=INT8)),
    "matmul_out": lambda x: quant_matmul(x[:, :3], integers(3, WIDTH, dtype=INT8)),
    "matmul_packed_right": lambda x: quant_matmul(
        integers(2, WIDTH, dtype=INT8), torch_npu.npu_format_cast(x, NZ).T
    ).T.contiguous(),
}


@pytest.mark.parametrize("name", OF_FLOATS)
def test_float16(name):
    check(OF_FLOATS[name])


@pytest.mark.parametrize("name", OF_CODES)
def test_int8(name):
    check(OF_CODES[name], INT8)


@pytest.mark.usefixtures("ascend950")
def test_mx_quant():
    check(lambda x: torch_npu.npu_dynamic_mx_quant(x)[0].view(torch.uint8))
