import numpy as np
import pytest
import samples
import torch
import torch_npu
from low_precision import BF16, FP16, FP32, UINT8, call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half


@pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)
def test_sign_bits(dtype):
    x = torch.randint(-2, 2, (43,)).to(dtype)
    packed = call(torch_npu.npu_sign_bits_pack, x, 2)
    assert packed.tolist() == np.packbits(x >= 0, bitorder="little").reshape(2, 3).tolist()
    signs = call(torch_npu.npu_sign_bits_unpack, packed.flatten(), 4, dtype)
    assert signs.shape == (4, 12) and signs.dtype == dtype
    assert signs.flatten().tolist() == [1 if v >= 0 else -1 for v in x] + [-1] * 5


SAMPLES = {
    "npu.npu_sign_bits_pack": lambda: samples.call(half(11), 2),
    "npu.npu_sign_bits_unpack": lambda: samples.call(ones(3, dtype=UINT8), 2, FP16),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("pack", lambda: {"size": 3}, "size must divide"),
        ("unpack", lambda: {"dtype": BF16}, "float32 or float16"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_sign_bits_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
