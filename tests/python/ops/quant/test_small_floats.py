"""The codec, on every code and at every rounding boundary."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch_npu
from low_precision import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    FP32,
    LARGEST,
    UINT8,
    VALUES,
    assert_same,
    call,
    decoded,
    pack_nibbles,
    rounded,
)
from torch_npu import npu_dtype_cast

ML_DTYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    E2M1: ml_dtypes.float4_e2m1fn,
}


def encode(x, dtype):
    if dtype in (E2M1, E1M2):
        return call(npu_dtype_cast, x, dtype)
    return call(torch_npu.npu_quantize, x, torch.ones(1), None, dtype, -1, False).view(UINT8)


def decode(codes, dtype):
    if dtype not in (E4M3, E5M2):
        return call(npu_dtype_cast, codes, FP32, dtype)
    # A cast from these would be PyTorch's.
    return call(torch_npu.npu_anti_quant, codes.view(dtype), torch.ones(1), dst_dtype=BF16).float()


def every_code(dtype):
    codes = torch.arange(len(VALUES[dtype]))
    return codes.to(UINT8) if len(codes) == 256 else pack_nibbles(codes)


def boundaries(dtype):
    """Each value and each midpoint with the float32 on either side, and every bfloat16."""
    values = VALUES[dtype][VALUES[dtype].isfinite()].unique().float()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2])
    sides = [points.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    halves = torch.arange(65536).to(torch.int16).view(BF16).float()
    return torch.cat([points, *sides, halves]).repeat(2)


@pytest.mark.parametrize("dtype", VALUES)
def test_every_code_decodes_and_encodes_to_itself(tier, ascend950, dtype):
    values = decode(every_code(dtype), dtype)
    assert_same(values, VALUES[dtype])
    numbers = ~values.isnan()
    assert torch.equal(values.signbit()[numbers], VALUES[dtype].signbit()[numbers])
    kept = values.isfinite() if len(values) == 256 else slice(None)
    assert torch.equal(encode(values, dtype)[kept], every_code(dtype)[kept])


@pytest.mark.parametrize("dtype", VALUES)
def test_every_boundary(tier, ascend950, dtype):
    x = boundaries(dtype)
    assert_same(decoded(encode(x, dtype), dtype), rounded(x, dtype))


@pytest.mark.parametrize("dtype", ML_DTYPES)
def test_ml_dtypes_agrees(tier, ascend950, dtype):
    theirs = np.arange(len(VALUES[dtype]), dtype=np.uint8).view(ML_DTYPES[dtype])
    assert_same(decode(every_code(dtype), dtype), torch.from_numpy(theirs.astype(np.float32)))
    x = boundaries(dtype)
    x = x[~x.isnan()]
    # Its casts do not saturate.
    clamped = x.clamp(-LARGEST[dtype], LARGEST[dtype]).numpy()
    codes = torch.from_numpy(clamped.astype(ML_DTYPES[dtype]).view(np.uint8))
    assert torch.equal(encode(x, dtype), pack_nibbles(codes) if dtype == E2M1 else codes)


def test_every_e8m0_code(tier, ascend950):
    scales = torch.arange(256).to(UINT8).view(1, 128, 2)
    x = torch.ones(1, 256 * 32).to(E4M3)
    values = call(torch_npu.npu_anti_mx_quant, x, scales, dst_type=FP32)[0, ::32]
    theirs = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_same(values, torch.from_numpy(theirs))


@pytest.mark.parametrize("mode", ["rint", "round", "floor"])
@pytest.mark.parametrize("dtype", [E2M1, E1M2])
def test_every_boundary_in_each_rounding_mode(tier, ascend950, dtype, mode):
    x = boundaries(dtype)
    x = x[x.abs() <= LARGEST[dtype]]
    # The largest value holds the scale of each row at 1.
    rows = torch.stack([x, torch.full_like(x, LARGEST[dtype])], 1)
    y, scale = call(torch_npu.npu_dynamic_mx_quant, rows, dst_type=dtype, round_mode=mode)
    assert (scale[..., 0] == 127).all()
    assert_same(decoded(y, dtype), rounded(rows, dtype, mode))
