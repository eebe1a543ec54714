"""The codec, on every code and at every rounding boundary; and npu_dtype_cast."""

import ml_dtypes
import numpy as np
import pytest
import samples
import torch
import torch_npu
from low_precision import (
    BF16,
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    HIF8,
    INT32,
    LARGEST,
    NEEDS_950,
    UINT8,
    VALUES,
    assert_same,
    call,
    decoded,
    ones,
    pack_nibbles,
    rounded,
)
from refusals import assert_refuses, refusals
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


def test_a_cast_to_hifloat8_overflows(tier, ascend950):
    x = torch.tensor([40959.0, 40960, -torch.inf, torch.nan, -0.0, -1e-9])
    assert call(npu_dtype_cast, x, HIF8).tolist() == [0x6E, 0x6F, 0xEF, 0x80, 0, 0]


@pytest.mark.parametrize("source", [FP32, FP16, BF16, torch.float64, INT32])
@pytest.mark.parametrize("dtype", [HIF8, E2M1, E1M2])
def test_casts_of_views_there_and_back(ascend950, source, dtype):
    x = (torch.randn(6, 5, 3) * 3).to(source).permute(2, 1, 0)
    codes = call(npu_dtype_cast, x, dtype)
    assert_same(decoded(codes, dtype), rounded(x, dtype))
    back = call(npu_dtype_cast, codes.transpose(0, 1), source, dtype)
    assert back.dtype == source
    assert_same(back, rounded(x, dtype).to(source).transpose(0, 1))
    assert_same(decoded(call(npu_dtype_cast, codes, HIF8, dtype), HIF8), rounded(x, dtype))
    assert call(npu_dtype_cast, x[:0], dtype).shape == (0, *codes.shape[1:])


def test_casts_to_int4_and_from_bytes(ascend950):
    x = torch.tensor([1, -2, 99, -99], dtype=INT32)
    assert call(npu_dtype_cast, x, torch_npu.int4).tolist() == [0xE1, 0x87]
    scales = torch.tensor([126, 130], dtype=UINT8)
    assert call(npu_dtype_cast, scales, torch_npu.float32, E8M0).tolist() == [0.5, 8]


@pytest.mark.parametrize("cast", [npu_dtype_cast, torch.ops.npu._npu_dtype_cast])
def test_ordinary_casts_copy_and_have_gradients(cast):
    x = torch.tensor([0.5, -1.75]).npu().requires_grad_()
    assert cast(x, INT32).tolist() == [0, -1]
    assert cast(x, FP32).data_ptr() != x.data_ptr()
    cast(x, FP16).backward(torch.tensor([2, 3], dtype=FP16).npu())
    assert x.grad.dtype == FP32 and x.grad.tolist() == [2, 3]
    torch.library.opcheck(torch.ops.npu.npu_dtype_cast, (x.detach(), 5))


@pytest.mark.parametrize("dtype", [E4M3, HIF8, E2M1, torch_npu.int4])
def test_small_casts_need_a_950(dtype):
    assert_refuses("npu_dtype_cast", {"self": ones(2, dtype=INT32), "dtype": dtype}, NEEDS_950)


@refusals(("changes", "message"), [
    (lambda: {"dtype": E2M1}, "The last dim input shape must be divisible by 2"),
    (lambda: {"dtype": 999}, "dtype must be a type of the chip, but got 999"),
    (lambda: {"dtype": torch_npu.int4}, "only int32 can be cast to int4, but got float32"),
    (lambda: {"input_dtype": HIF8}, "self is float32, which cannot hold input_dtype hifloat8"),
    (lambda: {"self": ones(2, dtype=UINT8), "input_dtype": torch_npu.int4}, "not implemented"),
])  # fmt: skip
def test_bad_casts(ascend950, changes, message):
    assert_refuses("npu_dtype_cast", {"self": ones(3), "dtype": FP16} | changes(), message)


SAMPLES = {
    "npu.npu_dtype_cast": lambda: samples.call(
        samples.trained(samples.single(4, 4)), torch.float16
    ),
    "npu._npu_dtype_cast": lambda: samples.call(
        samples.trained(samples.single(4, 4)), torch.float16
    ),
}
