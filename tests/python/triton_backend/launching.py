"""What the tests of Triton kernels share. Importing it skips them without a supported Triton."""

import pytest
import torch
from releases import require_triton

triton = require_triton()
tl = triton.language

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def each(name, values):
    return pytest.mark.parametrize(
        name, values, ids=lambda value: str(value).removeprefix("torch.")
    )


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def assert_rounded(actual, exact, roundings=1):
    """Within that many units in the last place of a float64 value."""
    limits = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.cpu().double(),
        exact.to(actual.dtype).double(),
        rtol=roundings * limits.eps,
        atol=limits.smallest_normal * limits.eps,
        equal_nan=True,
    )


def random_integers(shape, dtype):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max, shape, dtype=dtype)


@triton.jit
def _map_kernel(x, y, out, FUNCTION: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    if y is None:
        tl.store(out + at, FUNCTION(tl.load(x + at)))
    else:
        tl.store(out + at, FUNCTION(tl.load(x + at), tl.load(y + at)))


def mapped(function, x, y=None, dtype=None):
    """A jit function of one or two vectors, each taken as one block."""
    out = torch.empty(x.shape, dtype=dtype or x.dtype, device="npu")
    _map_kernel[(1,)](x.npu(), None if y is None else y.npu(), out, function, len(x))
    return out


@triton.jit
def offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)
