import dataclasses
import io

import pytest
import torch
from low_precision import (
    BF16,
    E2M1,
    E4M3,
    FP16,
    FP32,
    INT8,
    assert_same,
    block_magnitudes,
    decoded,
    microscaled,
    per_element,
    powers_of_two,
    rounded,
    wide_ranging,
)

import foothill
from foothill import testing

RECIPES = ["fp8_current_scaling", "fp8_delayed_scaling", "mxfp8", "mxfp4", "nvfp4"]
ALIASES = {"fp8": RECIPES[1], "mxfp8_block_scaling": "mxfp8", "mxfp4_block_scaling": "mxfp4"}


def nonzero(divisor):
    return divisor.masked_fill(divisor == 0, 1)


def definition(x, recipe):
    """The elements, the block scales repeated for each of them, and the tensor's scale."""
    x, one = x.float(), torch.tensor(1.0)
    if recipe == "fp8_delayed_scaling":
        return rounded(x, E4M3), one, one
    if recipe == "fp8_current_scaling":
        scale = x.abs().max() / 448
        return rounded(x / nonzero(scale), E4M3), one, scale
    if recipe == "nvfp4":
        scale = x.abs().max() / (448 * 6)
        blocks = rounded(block_magnitudes(x, (1, 16)) / nonzero(6 * scale), E4M3).float()
        blocks = per_element(blocks, x.shape, (1, 16))
        return rounded(x / nonzero(blocks * scale), E2M1), blocks, scale
    values, codes = microscaled(x, E4M3 if recipe == "mxfp8" else E2M1)
    return values, per_element(powers_of_two(codes), x.shape, (1, 32)).float(), one


def check(x, recipe):
    q = foothill.quantize(x, recipe)
    values, blocks, scale = definition(x.cpu(), recipe)
    assert_same(decoded(q.codes, E2M1 if "fp4" in recipe else E4M3)[..., : x.size(-1)], values)
    assert_same(torch.tensor(q.scale), scale)
    if q.block_scales is not None:
        block = (1, 16 if recipe == "nvfp4" else 32)
        assert_same(per_element(q.block_scales.cpu().float(), x.shape, block), blocks)
    back = q.dequantize()
    assert (back.dtype, back.device) == (x.dtype, x.device)
    assert_same(back, (values.float() * (blocks * scale)).to(x.dtype))
    return back


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_each_recipe_equals_its_definition(tier, recipe, device):
    for shape, dtype in [((1, 1), FP32), ((2, 5, 37), FP16), ((9, 4111), FP32), ((64, 96), BF16)]:
        check(wide_ranging(*shape, dtype=dtype).to(device), recipe)
    check(wide_ranging(40, 50).to(device).T[::2], recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_zeros_subnormals_nan_and_infinities(recipe):
    assert not check(torch.zeros(2, 40), recipe).any()
    check(torch.randn(2, 40) * 1e-39, recipe)
    for special in torch.nan, torch.inf:
        x = torch.rand(2, 40)
        x[0, 33] = special
        spoiled = int(check(x, recipe).isnan().sum())
        alone = int(special != torch.inf)
        assert spoiled == {"mxfp8": 8, "mxfp4": 8, "fp8_delayed_scaling": alone}.get(recipe, 80)


@pytest.mark.parametrize("recipe", [*RECIPES, *ALIASES])
@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
def test_a_round_trip_is_within_the_tolerance(recipe, dtype):
    reference, x = testing.make_reference_and_test_tensors((128, 200), test_dtype=dtype)
    q = foothill.quantize(x, recipe)
    assert q.recipe == ALIASES.get(recipe, recipe) and not q.dequantize().requires_grad
    testing.assert_close(q.dequantize(), reference, **testing.quantization_tols(recipe))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_delayed_scaling_looks_back(device):
    history = torch.zeros(2, device=device)
    steps = [(3.0, None), (50.0, 3.0), (torch.inf, 50.0), (1.0, 50.0), (2.0, 1.0), (7.0, 2.0)]
    for amax, earlier in steps:
        x = torch.cat([torch.rand(99), torch.tensor([-amax])])
        q = foothill.quantize(x.to(device), "fp8", amax_history=history, margin=1)
        multiplier = torch.tensor(448.0) / (earlier or 224) / 2
        assert q.scale == 1 / multiplier and history[0] == amax
        assert_same(decoded(q.codes, E4M3), rounded(x * multiplier, E4M3))
    assert history.tolist() == [7, 2]


@pytest.mark.parametrize(
    ("left", "right"), [*zip(RECIPES, RECIPES, strict=True), ("mxfp8", "nvfp4")]
)
def test_products(tier, left, right):
    def matrix(recipe, shape, flipped):
        q = foothill.quantize(torch.randn(shape[::-1] if flipped else shape).npu(), recipe)
        return q.T if flipped else q

    for flips in [(False, True), (False, False), (True, True)]:
        a = matrix(left, (7, 75) if flips[0] else (2, 7, 75), flips[0])
        b = matrix(right, (75, 301), flips[1])
        expected = a.dequantize().cpu().double() @ b.dequantize().cpu().double()
        testing.assert_close(a @ b, expected, rtol=1e-6, atol=3e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_vectors_and_empty_tensors(recipe):
    def q(*shape, dtype=BF16):
        return foothill.quantize(torch.ones(shape, dtype=dtype), recipe)

    assert (q(5) @ q(5, 3)).tolist() == [5, 5, 5]
    assert (q(2, 0) @ q(0, 3)).tolist() == [[0] * 3] * 2
    assert (q(0, 5) @ q(5, 3)).shape == (0, 3) and (q(2, 5) @ q(0, 5).T).shape == (2, 0)
    assert (q(5) @ q(5, 3)).dtype == BF16 and (q(5) @ q(5, 3, dtype=FP16)).dtype == FP32
    assert q(0, 5).dequantize(FP32).dtype == FP32


def test_it_can_be_saved_and_shown():
    q, file = foothill.quantize(torch.rand(3, 40), "nvfp4"), io.BytesIO()
    torch.save(q, file)
    with torch.serialization.safe_globals([foothill.QuantizedTensor]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded.dequantize(), q.dequantize())
    assert repr(q.T).startswith("QuantizedTensor(recipe='nvfp4', shape=[40, 3]")


def test_bad_input():
    x = torch.rand(4, 8)
    q = foothill.quantize(x, "mxfp4")
    for error, message, action in [
        (ValueError, "nvfp4, but got 'int8'", lambda: foothill.quantize(x, "int8")),
        (TypeError, "but got float64", lambda: foothill.quantize(x.double(), "fp8")),
        (TypeError, "x must be a tensor", lambda: foothill.quantize([1.0], "fp8")),
        (ValueError, "a scalar", lambda: foothill.quantize(x[0, 0], "fp8")),
        (ValueError, "the CPU or an npu", lambda: foothill.quantize(x.to("meta"), "fp8")),
        (ValueError, "belong to fp8_delayed", lambda: foothill.quantize(x, "mxfp8", margin=1)),
        (ValueError, "float32 vector", lambda: foothill.quantize(x, "fp8", amax_history=x)),
        (ValueError, r"\[4, 8\] and \[4, 8\]", lambda: q @ q),
        (RuntimeError, "same device", lambda: q @ foothill.quantize(x.npu(), "mxfp4").T),
        (TypeError, "but got int8", lambda: q.dequantize(INT8)),
        (ValueError, "not the parts", lambda: dataclasses.replace(q, shape=(4, 99)).dequantize()),
    ]:
        with pytest.raises(error, match=f"foothill.quantize: .*{message}"):
            action()


def test_importing_torch_loads_none_of_it(run_python):
    run_python("""
        import sys, torch, foothill
        assert not {"foothill._api.quantize", "foothill.testing"} & set(sys.modules)
        x = torch.ones(2)
        foothill.testing.assert_close(foothill.quantize(x, "fp8").dequantize(), x)
    """)
