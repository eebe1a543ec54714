"""Helpers for comparing results on an npu with a float64 reference."""

from collections.abc import Sequence

import torch

from foothill._api import recipes

__all__ = ["assert_close", "dtype_tols", "make_reference_and_test_tensors", "quantization_tols"]

_DTYPE_TOLS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def dtype_tols(dtype: torch.dtype) -> dict[str, float]:
    """`rtol` and `atol` for a result of this dtype."""
    if dtype not in _DTYPE_TOLS:
        known = ", ".join(map(str, _DTYPE_TOLS))
        raise ValueError(f"dtype_tols: dtype must be one of {known}, but got {dtype!r}")
    rtol, atol = _DTYPE_TOLS[dtype]
    return {"rtol": rtol, "atol": atol}


def quantization_tols(recipe: str) -> dict[str, float]:
    """`rtol` and `atol` for values of about 1 that went through a recipe of `foothill.quantize`."""
    if recipes.canonical_recipe("quantization_tols", recipe).endswith("fp4"):
        return {"rtol": 0.25, "atol": 0.125}
    return {"rtol": 0.125, "atol": 0.0675}


def make_reference_and_test_tensors(
    shape: int | Sequence[int],
    *,
    min_val: float = 0.0,
    max_val: float = 1.0,
    test_dtype: torch.dtype = torch.float32,
    test_device: torch.device | str = "npu",
    requires_grad: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A float64 tensor on the CPU and a tensor to test, with exactly the same uniform values."""
    size = [shape] if isinstance(shape, int) else shape
    drawn = torch.empty(size, dtype=torch.float64, device="cpu").uniform_(min_val, max_val)
    rounded = drawn.to(test_dtype)
    reference, test = rounded.to(torch.float64, copy=True), rounded.to(test_device)
    return reference.requires_grad_(requires_grad), test.requires_grad_(requires_grad)


def assert_close(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Asserts `|actual - expected| <= atol + rtol * |expected|`, across devices and dtypes.

    A tolerance that is not given is `dtype_tols` of the coarser dtype, or 0 if neither has any. A
    failure says how many elements differ, the range of their indices, and the worst of them.
    """
    __tracebackhide__ = True
    for name, value in ("actual", actual), ("expected", expected):
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"assert_close: {name} must be a tensor, but got {type(value).__name__}"
            )
    if actual.shape != expected.shape:
        raise AssertionError(
            f"Shapes differ: actual {list(actual.shape)}, expected {list(expected.shape)}"
        )
    defaults = max(_DTYPE_TOLS.get(t.dtype.to_real(), (0.0, 0.0)) for t in (actual, expected))
    rtol, atol = defaults[0] if rtol is None else rtol, defaults[1] if atol is None else atol

    got, wanted = _widened(actual), _widened(expected)
    if rtol == atol == 0 and got.dtype == wanted.dtype == torch.int64:
        wrong = got != wanted  # float64 cannot tell large integers apart.
    else:
        common = torch.promote_types(torch.promote_types(got.dtype, wanted.dtype), torch.float64)
        wrong = ~torch.isclose(got.to(common), wanted.to(common), rtol, atol, equal_nan)
    if wrong.any():
        raise AssertionError(
            f"actual ({actual.dtype} on {actual.device}) is not close to "
            f"expected ({expected.dtype} on {expected.device}) at rtol={rtol:g}, atol={atol:g}.\n"
            + _describe(got, wanted, wrong, rtol, atol)
        )


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    host = tensor.detach().cpu()
    if host.is_complex():
        return host.to(torch.complex128)
    return host.double() if host.is_floating_point() else host.long()


def _describe(
    got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor, rtol: float, atol: float
) -> str:
    places = wrong.nonzero()
    got, wanted = got[wrong], wanted[wrong]
    errors, allowed = (got - wanted).abs().double(), atol + rtol * wanted.abs().double()
    worst = int((errors - allowed).nan_to_num(nan=torch.inf).argmax())
    box = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in places.T)
    return (
        f"{len(places)} of {wrong.numel()} elements differ, all within [{box}].\n"
        f"The worst is at {places[worst].tolist()}: actual {got[worst].item()}, "
        f"expected {wanted[worst].item()}, off by {errors[worst]:g} "
        f"where {allowed[worst]:g} is allowed."
    )
