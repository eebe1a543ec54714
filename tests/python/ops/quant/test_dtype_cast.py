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
    NEEDS_950,
    UINT8,
    assert_same,
    call,
    decoded,
    ones,
    rounded,
)
from refusals import assert_refuses, refusals
from torch_npu import npu_dtype_cast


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


def test_the_private_cast_reads_the_whole_number_of_a_dtype(ascend950):
    x = torch.randn(2, 6)
    assert_same(decoded(call(torch.ops.npu._npu_dtype_cast, x, HIF8), HIF8), rounded(x, HIF8))
    with pytest.raises(RuntimeError, match="must be a type of the chip, but got 517"):
        torch.ops.npu._npu_dtype_cast(x.npu(), 512 + 5)  # The low byte is float16's number.


def test_a_real_input_gets_the_real_part_of_a_complex_gradient():
    x = ones(2).requires_grad_()
    npu_dtype_cast(x, torch.complex64).backward(torch.tensor([2 + 1j, -3j]).npu())
    assert x.grad.tolist() == [2, 0]


def test_bytes_that_are_read_as_another_type_have_no_gradient(ascend950):
    y = npu_dtype_cast(ones(2, dtype=E4M3).requires_grad_(), FP32, E5M2)
    with pytest.raises(NotImplementedError, match="unless input_dtype is that of self"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [E4M3, HIF8, E2M1, torch_npu.int4])
def test_small_casts_need_a_950(dtype):
    assert_refuses("npu_dtype_cast", {"self": ones(2, dtype=INT32), "dtype": dtype}, NEEDS_950)


@refusals(("changes", "message"), [
    (lambda: {"dtype": E2M1}, "The last dim input shape must be divisible by 2"),
    (lambda: {"dtype": 999}, "dtype must be a type of the chip, but got 999"),
    (lambda: {"dtype": torch.uint3}, "dtype must be a type of the chip, but got uint3"),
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
