"""Random float operands, and how close their product must be to float64."""

import pytest
import torch

# Half a unit in the last place, and for float32 the error of the sums.
TOLERANCES = {torch.float32: 1e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def check(out, expected, dtype):
    assert out.dtype == dtype
    atol = 3e-5 * expected.abs().max().item()
    torch.testing.assert_close(out.cpu().double(), expected, rtol=TOLERANCES[dtype], atol=atol)


def random(*shape, dtype):
    return torch.randn(shape).to(dtype)
