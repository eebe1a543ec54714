import math

import pytest
import samples
import torch
import torch_npu
from activation_reference import halves
from float64_checks import (
    assert_encodes,
    assert_microscales,
    assert_rounds,
    every_float,
)
from low_precision import (
    BF16,
    E2M1,
    E4M3,
    FP32,
    INT4,
    INT8,
    INT32,
    LARGEST,
    NEEDS_950,
    call,
    ones,
)
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, half, int32, on_950, single


def swish(x, alpha=1.0):
    return x / (1 + torch.exp(-alpha * x))


def swiglu(x, left, dim=-1):
    gate, linear = halves(x.double(), left, dim)
    return swish(gate) * linear


def clipped(gate, linear, limit=7.0, alpha=1.702, bias=1.0):
    return swish(gate.clamp(max=limit), alpha) * (linear.clamp(-limit, limit) + bias)


def by_row(factors, sizes, rows):
    """The factors of each row's group, and zeros for rows in none."""
    repeated = factors.double().reshape(len(sizes), -1).repeat_interleave(torch.tensor(sizes), 0)
    return torch.cat([repeated, repeated.new_zeros(rows - len(repeated), repeated.size(1))])


def test_a_limit_beyond_float32_clips_nothing():
    x = torch.randn(3, 8) * 20
    y = call(torch_npu.npu_clipped_swiglu, x, limit=1e39)
    assert_rounds(y, clipped(x.double()[:, ::2], x.double()[:, 1::2], limit=math.inf))


@every_float
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("dim", [-1, 1])
def test_clipped_swiglu(tier, dtype, interleaved, dim):
    x = (torch.randn(5, 6, 14) * 3).to(dtype)
    options = {"limit": 2.0, "alpha": 0.7, "bias": 1.25}
    sizes = torch.tensor([1, 0, 3])
    y = call(
        torch_npu.npu_clipped_swiglu,
        x,
        group_index=sizes,
        dim=dim,
        interleaved=interleaved,
        **options,
    )
    rows = x.double().reshape(math.prod(x.shape[:dim]), -1)
    exact = clipped(
        *((rows[:, ::2], rows[:, 1::2]) if interleaved else rows.chunk(2, 1)), **options
    )
    exact[4:] = math.nan
    assert y.shape == x.chunk(2, dim)[0].shape
    assert_rounds(y.reshape(exact.shape), exact)


@pytest.mark.parametrize("code", [INT8, INT4], ids=str)
@pytest.mark.parametrize("left", [True, False])
def test_swiglu_quant(tier, code, left):
    x, smooth, offsets = torch.randn(2, 4, 76).half(), torch.randn(3, 38), torch.randn(3, 38)
    common = {"smooth_scales": smooth, "activate_left": left, "dst_type": code}
    exact = swiglu(x, left).flatten(0, 1) * by_row(smooth, [3, 0, 4], 8)

    ends = torch.tensor([3, 3, 7], dtype=INT32)
    codes, scale = call(torch_npu.npu_swiglu_quant, x, group_index=ends, quant_mode=1, **common)
    factors = (LARGEST[code] / exact.abs().amax(1)).nan_to_num(posinf=math.nan)
    assert codes.dtype == INT8
    assert_rounds(scale, factors.view(2, 4))
    assert_encodes(codes.flatten(0, 1)[:7], (exact * factors[:, None])[:7], code)
    assert codes[1, 3].eq(-128).all()

    sizes = torch.tensor([3, 0, 4], dtype=INT32)
    codes, scale = call(
        torch_npu.npu_swiglu_quant,
        x,
        offsets=offsets,
        group_index=sizes,
        group_list_type=1,
        **common,
    )
    assert_encodes(codes.flatten(0, 1)[:7], (exact + by_row(offsets, [3, 0, 4], 8))[:7], code)
    assert scale.isnan().all()


@pytest.mark.parametrize("mode", [0, 1, 2])
@pytest.mark.parametrize("left", [True, False])
def test_dequant_swiglu_quant_by_group(tier, mode, left):
    x, sizes = torch.randint(-99, 99, (9, 128), dtype=INT32), [2, 0, 5]
    weight, token, smooth = torch.rand(3, 128) / 5, torch.rand(9, 1), torch.rand(3, 64) + 0.5
    wide = x * by_row(weight, sizes, 9) * token
    pairs = (wide[:, ::2], wide[:, 1::2]) if mode == 1 else halves(wide, left)
    exact = clipped(*pairs) if mode else swiglu(wide, left)

    def run(**options):
        return call(
            torch_npu.npu_dequant_swiglu_quant,
            x,
            weight_scale=weight,
            activation_scale=token,
            group_index=torch.tensor(sizes),
            activate_left=left,
            swiglu_mode=mode,
            **options,
        )

    codes, scale = run(quant_scale=smooth, quant_mode=1)
    smoothed = exact * by_row(smooth, sizes, 9)
    steps = smoothed.abs().amax(1) / 127
    assert_rounds(scale[:7], steps[:7])
    assert_encodes(codes[:7], (smoothed / steps[:, None])[:7], INT8)
    assert scale[7:].isnan().all() and codes[7:].eq(-128).all()

    steps, offsets = torch.tensor([0.5, 1, 0.25]), torch.tensor([3.0, 0, -2])
    codes, scale = run(quant_scale=steps, quant_offset=offsets)
    static = (exact / by_row(steps, sizes, 9)).nan_to_num() + by_row(offsets, sizes, 9)
    assert_encodes(codes[:7], static[:7], INT8)
    assert scale.isnan().all() and codes[7:].eq(-128).all()


def test_dequant_swiglu_quant_of_floats_leaves_them_alone():
    x = torch.randn(2, 3, 10).to(BF16).npu()
    before = x.clone()
    codes, scale = torch_npu.npu_dequant_swiglu_quant(x, quant_mode=1)
    assert_encodes(codes, swiglu(x.cpu(), False) / scale.cpu()[..., None], INT8)
    assert torch.equal(x, before)
    assert torch_npu.npu_dequant_swiglu_quant(x[:0], quant_mode=1)[0].shape == (0, 3, 5)


@pytest.mark.parametrize("bias_dtype", [INT32, FP32], ids=str)
@pytest.mark.parametrize(("code", "mode"), [(E4M3, "rint"), (E2M1, "floor")], ids=str)
def test_dequant_swiglu_quant_on_950(ascend950, bias_dtype, code, mode):
    x, weight = torch.randint(-30, 30, (6, 10), dtype=INT32), torch.rand(10) / 4
    bias = torch.randint(-3, 3, (10,)).to(bias_dtype)
    codes, scale = call(
        torch_npu.npu_dequant_swiglu_quant,
        x,
        weight_scale=weight,
        bias=bias,
        quant_mode=1,
        dst_type=code,
        round_mode=2 if mode == "floor" else 0,
        activate_dim=0,
    )
    wide = (x + bias) * weight.double() if bias_dtype == INT32 else x * weight.double() + bias
    exact = swiglu(wide, False, 0)
    steps = exact.abs().amax(1) / LARGEST[code]
    assert_rounds(scale, steps)
    assert_encodes(codes, exact / steps[:, None], code, mode)


def test_swiglu_mx_quant(ascend950):
    x = torch.randn(70, 140).to(BF16)
    assert_microscales(*call(torch_npu.npu_swiglu_mx_quant, x), swiglu(x, False), E2M1)
    results = call(torch_npu.npu_swiglu_mx_quant, x, swiglu_mode=1, axis=-2, dst_type=E4M3)
    exact = clipped(x.double()[:, ::2], x.double()[:, 1::2])
    assert_microscales(*results, exact, E4M3, axis=-2)


@pytest.mark.parametrize("left", [True, False])
def test_swiglu_and_its_gradient_along_both_axes(ascend950, left):
    x, dy = torch.randn(70, 76).half(), torch.randn(70, 38).half()
    wide = x.double().requires_grad_()
    exact = swiglu(wide, left)
    exact.backward(dy.double())
    forward = torch_npu.npu_swiglu_mx_quant_with_dual_axis
    backward = torch_npu._npu_swiglu_backward_mx_quant_with_dual_axis
    for results, values in [
        (call(forward, x, activate_left=left), exact.detach()),
        (call(backward, x, dy, activate_left=left), wide.grad),
    ]:
        assert_microscales(*results[:2], values, E4M3, bound=448)
        assert_microscales(*results[2:], values, E4M3, bound=448, axis=-2)
    *_, codes, scales = call(forward, x, activate_left=left, group_index=torch.tensor([5, 66]))
    assert_microscales(codes[5:66], scales[1:2], exact.detach()[5:66], E4M3, bound=448, axis=-2)
    assert codes[66:].float().isnan().all()


def test_rows_of_no_group_are_unwritten():
    x = torch.ones(2, 128).half().npu()
    codes, scale = torch_npu.npu_dequant_swiglu_quant(x, group_index=int32(0).long(), quant_mode=1)
    assert codes.eq(-128).all() and scale.isnan().all()


def groups(*sizes):
    return {"group_index": int32(*sizes).long()}


@refusals(("changes", "message"), [
    (lambda: groups(3, 2), OfValues("must cover at most 4 rows, but covers 5")),
    (lambda: groups(-1), OfValues("group_index must be from 0 to 4")),
    (lambda: groups(4) | {"x": ones(4, 6, dtype=INT32)}, "a multiple of 64"),
    (lambda: groups(4) | {"bias": ones(128, dtype=INT32)}, "bias must be None"),
    (lambda: {"x": ones(4, 7, dtype=INT32)}, "must have an even size"),
    (lambda: {"x": half(4, 8), "activation_scale": ones(4)}, "None unless x is int32"),
    (lambda: {"weight_scale": ones(2, 128)}, "weight_scale must have shape"),
    (lambda: {"clamp_limit": 0.0}, "clamp_limit should be positive finite"),
    (lambda: {"swiglu_mode": 3}, "swiglu_mode must be one of"),
])  # fmt: skip
def test_bad_input_to_dequant_swiglu_quant(changes, message):
    arguments = {"x": ones(4, 128, dtype=INT32)} | changes()
    assert_refuses("npu_dequant_swiglu_quant", arguments, message)


@refusals(("name", "changes", "message"), [
    ("npu_swiglu_quant", lambda: {"group_index": int32(3, 2)}, OfValues("must not decrease")),
    ("npu_swiglu_quant", lambda: {"quant_mode": 0}, "offsets must be a"),
    ("npu_swiglu_quant", lambda: {"x": ones(1, 8194)}, "at most 8192"),
    ("npu_clipped_swiglu", lambda: {"dim": 2}, "dim must be from -2 to 1"),
    ("npu_swiglu_mx_quant", dict, NEEDS_950),
])  # fmt: skip
def test_bad_input(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[f"npu.{name}"]) | changes(), message)


SAMPLES = {
    "npu.npu_clipped_swiglu": lambda: samples.call(half(3, 8), group_index=int32(1, 1).long()),
    "npu.npu_swiglu_quant": lambda: samples.call(
        half(3, 8), smooth_scales=single(2, 4), group_index=int32(1, 3), quant_mode=1
    ),
    "npu.npu_dequant_swiglu_quant": lambda: samples.call(
        samples.int8(3, 128).int(),
        weight_scale=single(2, 128),
        activation_scale=single(3, 1),
        group_index=int32(1, 2).long(),
        quant_mode=1,
    ),
    "npu.npu_swiglu_mx_quant": on_950(lambda: samples.call(half(3, 8))),
    "npu.npu_swiglu_mx_quant_with_dual_axis": on_950(
        lambda: samples.call(half(3, 8), group_index=int32(1, 3).long(), dst_type=E2M1, scale_alg=0)
    ),
    "npu._npu_swiglu_backward_mx_quant_with_dual_axis": on_950(
        lambda: samples.call(half(3, 8), half(3, 4), dst_type=E2M1, scale_alg=0)
    ),
}
