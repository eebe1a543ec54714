import pytest
import torch

from foothill.testing import (
    assert_close,
    dtype_tols,
    make_reference_and_test_tensors,
    quantization_tols,
)


def test_tolerances():
    assert dtype_tols(torch.bfloat16) == {"rtol": 1.6e-2, "atol": 1e-5}
    assert quantization_tols("mxfp8_block_scaling") == {"rtol": 0.125, "atol": 0.0675}
    assert quantization_tols("mxfp4_block_scaling") == {"rtol": 0.25, "atol": 0.125}
    with pytest.raises(ValueError, match="but got torch.int8"):
        dtype_tols(torch.int8)
    with pytest.raises(ValueError, match="but got 'fp6'"):
        quantization_tols("fp6")


@pytest.mark.parametrize(("dtype", "device"), [(torch.bfloat16, "npu"), (torch.float64, "cpu")])
def test_the_two_tensors_are_equal_and_separate_leaves(dtype, device):
    reference, test = make_reference_and_test_tensors(
        500, min_val=-3, max_val=-2, test_dtype=dtype, test_device=device
    )
    assert (reference.dtype, test.dtype, test.device.type) == (torch.float64, dtype, device)
    assert torch.equal(reference, test.cpu().double()) and -3 <= test.min() < test.max() <= -2
    test.sum().backward()
    assert test.grad is not None and reference.requires_grad and reference.grad is None


def test_a_failure_says_where_and_by_how_much():
    expected = torch.ones(4, 6, dtype=torch.float64)
    actual = expected.half()
    actual[1, 2], actual[2, 4] = 1.25, 3
    with pytest.raises(AssertionError) as failure:
        assert_close(actual.npu(), expected)
    assert str(failure.value).splitlines() == [
        "actual (torch.float16 on npu:0) is not close to expected (torch.float64 on cpu) "
        "at rtol=0.001, atol=1e-05.",
        "2 of 24 elements differ, all within [1:3, 2:5].",
        "The worst is at [2, 4]: actual 3.0, expected 1.0, off by 2 where 0.00101 is allowed.",
    ]
    assert_close(actual.npu(), expected, atol=2)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([1.0], [[1.0]], r"Shapes differ: actual \[1\], expected \[1, 1\]"),
        ([9.0, torch.nan], [1.0, torch.nan], r"at \[1\]: actual nan"),
        ([1e30], [torch.inf], "expected inf"),
        ([2**60], [2**60 + 1], "off by 1 where 0"),
        (1j, 1.0, r"at \[\]: actual 1j"),
        ([True], [False], "1 of 1"),
    ],
)
def test_what_is_not_close(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(torch.tensor(actual), torch.tensor(expected))


def test_what_is_close():
    special = torch.tensor([torch.nan, torch.inf, 1.0])
    assert_close(special.npu(), special.double(), equal_nan=True)
    assert_close(torch.ones(2).bfloat16(), torch.full((2,), 1.01))
    assert_close(torch.ones(0), torch.ones(0))
