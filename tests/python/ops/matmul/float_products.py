"""Random float operands, whose GEMM multiplies them, and how close to float64 it must be."""

import contextlib
import warnings

import pytest
import torch

# Half a unit in the last place, and for float32 the error of the sums.
TOLERANCES = {torch.float32: 1e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


# There, float32 takes PyTorch's GEMM, but in the fused operators.
LEFT_TO_PYTORCH = ("portable", "neon")


@contextlib.contextmanager
def without_pytorchs_gemm():
    """Fails if a product reaches PyTorch's CPU kernels."""

    def fail(*args, **kwargs):
        raise AssertionError("PyTorch's GEMM ran")

    adding = ("addmm", "addmv", "addbmm", "baddbmm")
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is overridden.
            for name in ("mm", "bmm", "dot", "_int_mm", *adding):
                library.impl(name, fail, "CPU")
                library.impl(f"{name}.out", fail, "CPU")
            for name in adding:
                library.impl(f"{name}_", fail, "CPU")
        yield


def on_the_chosen_gemm(tier, dtype):
    left_to_pytorch = tier in LEFT_TO_PYTORCH and dtype == torch.float32
    return contextlib.nullcontext() if left_to_pytorch else without_pytorchs_gemm()


def check(out, expected, dtype):
    assert out.dtype == dtype
    atol = 3e-5 * expected.abs().max().item()
    torch.testing.assert_close(out.cpu().double(), expected, rtol=TOLERANCES[dtype], atol=atol)


def random(*shape, dtype):
    return torch.randn(shape).to(dtype)
