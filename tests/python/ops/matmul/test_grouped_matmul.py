import pytest
import torch
import torch.nn.functional as F
import torch_npu
from float64_checks import assert_rounds, every_float
from low_precision import (
    BF16,
    E2M1,
    E4M3,
    FP16,
    FP32,
    INT8,
    INT32,
    NZ,
    VALUES,
    assert_same,
    integers,
    moved,
    ones,
    pack_int4,
    pack_nibbles,
    paired,
    powers_of_two,
    words_of,
)
from ragged_experts import ENDS, EXPERT_OF_ROW, EXPERTS, SIZES, M, ends, floats, powers, product
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, single


def run(x, weight, **options):
    """Calls the operator on the npu, and checks that Meta agrees with it."""

    def on(device):
        named = {name: moved(value, device) for name, value in options.items()}
        return torch_npu.npu_grouped_matmul(moved(x, device), moved(weight, device), **named)

    real = on("npu")
    assert [(y.shape, y.dtype) for y in real] == [(y.shape, y.dtype) for y in on("meta")]
    return real


def joined(x, weight, **options):
    usual = {"group_list": torch.tensor(ENDS), "split_item": 2, "group_type": 0}
    (y,) = run(x, weight, **usual | options)
    return y


@every_float
def test_every_form_along_m(tier, dtype):
    x, weight = floats(M, 45, dtype=dtype), floats(EXPERTS, 45, 39, dtype=dtype)
    bias = floats(EXPERTS, 39, dtype=FP16 if dtype == FP16 else FP32)
    exact = product(x, weight) + bias[EXPERT_OF_ROW]
    parts, weights, biases = x.split(SIZES), weight.unbind(), bias.unbind()
    sizes = {"group_list": torch.tensor(SIZES), "group_list_type": 1}
    for y in [
        joined([x], [weight], bias=[bias]),
        joined([x], [weight.mT.contiguous().mT], bias=[bias.T.contiguous().T], **sizes),
        joined([x], weights, bias=biases, split_item=3, tuning_config=[8]),
        joined([x], weights, bias=biases, group_list=ENDS, group_type=None),
        joined(parts, weights, bias=biases, **sizes),
        joined(parts, weights, bias=biases, group_list=None),
        torch.cat(run(parts, weights, bias=biases, group_type=-1)),
        torch.cat(run([x], weights, bias=biases, group_list=ENDS)),
        torch.cat(
            torch_npu.npu_grouped_matmul(
                [x.npu()],
                [weight.npu()],
                bias=[bias.npu()],
                group_list=torch.tensor(ENDS).npu(),
                group_type=0,
            )
        ),
    ]:
        assert y.dtype == dtype
        assert_rounds(y, exact)


def test_unrelated_products_of_any_rank():
    x = [floats(2, 3, 5), floats(4, 2, 9).transpose(0, 1), floats(2, 1, 0)]
    weight = [floats(5, 7), floats(9, 1), floats(0, 3)]
    for y, a, b in zip(run(x, weight, group_type=-1), x, weight, strict=True):
        assert_rounds(y, a.double() @ b.double())


@every_float
def test_groups_along_k_give_the_gradient_of_the_weights(tier, dtype):
    x, dy = floats(M, 21, dtype=dtype), floats(M, 35, dtype=dtype)
    pairs = zip(x.double().split(SIZES), dy.double().split(SIZES), strict=True)
    exact = torch.stack([a.T @ b for a, b in pairs])
    assert_rounds(joined([x.T], [dy], group_type=2), exact)
    several = run([x.T], dy.split(SIZES), group_list=torch.tensor(ENDS), group_type=2)
    assert_rounds(torch.stack(several), exact)


def test_rows_past_the_last_group_are_unwritten():
    x, weight = floats(M + 9, 8), floats(EXPERTS, 8, 5)
    assert_rounds(
        joined([x], [weight]), F.pad(product(x[:M], weight), (0, 0, 0, 9), value=torch.nan)
    )
    nobody = torch.zeros(EXPERTS, dtype=torch.int64)
    assert joined([x], [weight], group_list=nobody).isnan().all()
    assert joined([x[:0]], [weight], group_list=nobody).shape == (0, 5)


def test_many_small_groups_share_the_threads():
    x, weight = floats(64 * 5, 128), floats(64, 128, 96)
    y = joined([x], [weight], group_list=torch.full((64,), 5), group_list_type=1)
    assert_rounds(y, (x.double().view(64, 5, 128) @ weight.double()).flatten(0, 1), atol=5e-6)


@pytest.mark.parametrize(("scale_dtype", "dtype"), [(FP32, FP16), (BF16, BF16), (FP32, BF16)])
def test_int8_to_floats(tier, scale_dtype, dtype):
    x, weight = integers(M, 67), integers(EXPERTS, 67, 41)
    scale, tokens = (torch.rand(EXPERTS, 41) / 1e4).to(scale_dtype), torch.rand(M)
    bias, shift = torch.randint(-9999, 9999, (EXPERTS, 41), dtype=INT32), floats(EXPERTS, 41)
    sums, scales = product(x, weight), scale[EXPERT_OF_ROW].double()
    y = joined([x], [weight], scale=[scale], bias=[bias], output_dtype=dtype)
    assert_rounds(y, (sums + bias[EXPERT_OF_ROW]) * scales)
    exact = sums * scales * tokens[:, None] + shift[EXPERT_OF_ROW]
    for act_type, activation in {
        0: lambda y: y,
        1: F.relu,
        2: lambda y: F.gelu(y, approximate="tanh"),
        4: lambda y: y * torch.sigmoid(1.702 * y),
        5: F.silu,
    }.items():
        options = {"scale": [scale], "bias": [shift], "output_dtype": dtype, "act_type": act_type}
        y = joined([x], [weight], per_token_scale=[tokens], **options)
        assert_rounds(y, activation(exact))
    options |= {"scale": scale.unbind(), "bias": shift.unbind(), "act_type": 0}
    y = joined(x.split(SIZES), weight.unbind(), per_token_scale=tokens.split(SIZES), **options)
    assert_rounds(y, exact)


def packed_scales(*shape):
    """Powers of two, which make every product exact, and their 64-bit words."""
    scale = 2.0 ** -torch.randint(5, 10, shape)
    return scale.double(), scale.view(INT32).long() | 1 << 46


def test_int8_to_integers(tier):
    x, weight = integers(M, 67), integers(EXPERTS, 67, 41)
    sums = product(x, weight)
    assert_same(joined([x], [weight], output_dtype=INT32), sums)
    scale, words = packed_scales(EXPERTS, 41)
    y = joined([x], [weight], scale=[words | 3 << 37])
    assert y.dtype == INT8
    assert_same(y, (sums * scale[EXPERT_OF_ROW] + 3).round().clamp(-128, 127))


def test_groups_that_name_their_experts():
    x, weight = integers(7, 9), integers(5, 9, 4)
    groups = torch.tensor([[3, 2], [1, 5], [0, 0]])
    y = joined([x], [weight], group_list=groups, group_list_type=2, output_dtype=INT32)
    assert_same(y, torch.cat([x[:2].long() @ weight[3].long(), x[2:].long() @ weight[1].long()]))


@pytest.mark.parametrize("transposed", [False, True])
def test_int4_by_int4(tier, transposed):
    x, weight = integers(M, 72, limit=8), integers(EXPERTS, 72, 40, limit=8)
    (scale, words), tokens = packed_scales(EXPERTS, 40), torch.rand(M)
    packed = pack_int4(weight.mT).mT if transposed else pack_int4(weight)
    y = joined([pack_int4(x)], [packed], scale=[words], per_token_scale=[tokens], output_dtype=BF16)
    assert_rounds(y, product(x, weight) * scale[EXPERT_OF_ROW] * tokens[:, None])


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize(("bits", "blocks"), [(8, ()), (4, ()), (4, (3,))])
def test_integer_weights(tier, dtype, bits, blocks):
    x, codes = floats(M, 96, dtype=dtype), integers(EXPERTS, 96, 40, limit=100 if bits == 8 else 8)
    # These weights are exact in 16 bits, so it does not matter whether they are rounded.
    scale = packed_scales(EXPERTS, *blocks, 40)[0].to(dtype)
    offset = integers(EXPERTS, *blocks, 40, limit=4).to(dtype)
    by_block = codes.double().view(EXPERTS, *blocks, -1, 40)
    weight = ((by_block + offset.unsqueeze(-2)) * scale.unsqueeze(-2)).view(codes.shape)
    stored = codes if bits == 8 else pack_int4(codes)
    exact = product(x, weight)
    y = joined([x], [stored], antiquant_scale=[scale], antiquant_offset=[offset])
    assert_rounds(y, exact, atol=2e-5)
    y = joined(
        [x], stored.unbind(), antiquant_scale=scale.unbind(), antiquant_offset=offset.unbind()
    )
    assert_rounds(y, exact, atol=2e-5)


@pytest.mark.parametrize("dtype", [BF16, INT8], ids=str)
def test_nz_weights_follow_writes(tier, dtype):
    x, weight = integers(M, 48, limit=3).to(dtype), integers(EXPERTS, 48, 64, limit=3).to(dtype)
    nz = torch_npu.npu_format_cast(weight.npu(), NZ)
    options = {"output_dtype": INT32 if dtype == INT8 else None}
    assert_same(joined([x], [nz], **options), product(x, weight))
    nz.neg_()
    assert_same(joined([x], [nz], **options), -product(x, weight))


@pytest.mark.parametrize(("dtype", "n", "step"), [(BF16, 360, 16), (INT8, 48, 32)])
def test_nz_weights_need_whole_blocks(dtype, n, step):
    x, weight = ones(2, 32, dtype=dtype), ones(1, 32, n, dtype=dtype)
    options = {"group_list": torch.tensor([2]), "output_dtype": INT32 if dtype == INT8 else None}
    assert joined([x], [weight], **options).eq(32).all()
    changes = {"x": [x], "weight": [torch_npu.npu_format_cast(weight, NZ)]} | groups(2)
    message = OfValues(f"N in multiples of {step}, but got K = 32 and N = {n}")
    assert_refuses("npu_grouped_matmul", usual() | changes, message)


@pytest.mark.parametrize(("blocks", "offset_blocks"), [(1, 0), (3, 0), (1, 1), (3, 3)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a8w4(tier, blocks, offset_blocks, transposed):
    k, n = 72, 88
    x, weight = integers(M, k), integers(EXPERTS, k, n, limit=8)
    scale, per_token = powers(EXPERTS, blocks, n), torch.rand(M, 1)
    exact = weight * scale.repeat_interleave(k // blocks, 1).double()
    # The bias that makes the result a plain product.
    options = {"bias": [8 * exact.sum(1).float()], "scale": [words_of(scale)]}
    if offset_blocks:
        options["offset"] = [powers(EXPERTS, offset_blocks, n)]
        exact += options["offset"][0].repeat_interleave(k // offset_blocks, 1)
    packed = pack_int4(weight.mT).mT if transposed else pack_int4(weight)
    y = joined([x], [packed], per_token_scale=[per_token], output_dtype=FP16, **options)
    assert_rounds(y, product(x, exact) * per_token)


def test_lazy_views_in_an_optional_list():
    x, weight, scale = integers(M, 8), integers(EXPERTS, 8, 8, limit=8), powers(EXPERTS, 1, 8)
    options = {"scale": [words_of(scale)], "offset": [0 * scale], "output_dtype": FP16}
    zeros = torch._efficientzerotensor((EXPERTS, 8), device="npu")
    for bias, value in [(torch._neg_view(ones(EXPERTS, 8)), -1), (zeros, 0)]:
        y = joined([x], [pack_int4(weight)], bias=[bias], **options)
        assert_rounds(y, product(x.double() - 8, weight * scale) + value)


def test_int4_with_a_scale_for_each_block(tier):
    x, weight = integers(M, 48, limit=8), integers(EXPERTS, 48, 24, limit=8)
    scale = powers(EXPERTS, 4, 24)
    y = joined([pack_int4(x)], [pack_int4(weight)], scale=[words_of(scale)], output_dtype=BF16)
    assert_rounds(y, product(x, weight * scale.repeat_interleave(12, 1)))


@pytest.mark.parametrize("per_token", [M + 2, EXPERTS])
def test_float8(ascend950, per_token):
    x, weight = floats(M + 2, 33, dtype=E4M3), floats(EXPERTS, 33, 17, dtype=E4M3)
    scale, rows, bias = powers(EXPERTS, 17), powers(per_token), floats(EXPERTS, 17)
    y = joined([x], [weight], scale=[scale], per_token_scale=[rows], bias=[bias], output_dtype=FP32)
    rows = rows[EXPERT_OF_ROW] if per_token == EXPERTS else rows[:M]
    exact = product(x[:M], weight) * scale[EXPERT_OF_ROW] * rows[:, None] + bias[EXPERT_OF_ROW]
    assert_rounds(y, F.pad(exact, (0, 0, 0, 2), value=torch.nan))


def test_microscaled(ascend950):
    x, weight = floats(M, 128, dtype=E4M3), torch.randint(16, (EXPERTS, 128, 6))
    rows, scale = (torch.randint(124, 130, s).byte() for s in [(M, 4), (EXPERTS, 4, 6)])
    e8m0 = torch_npu.float8_e8m0fnu
    y = joined(
        [x], [pack_nibbles(weight)], scale=[paired(scale, -2)], per_token_scale=[paired(rows, -1)],
        weight_dtype=E2M1, scale_dtype=e8m0, per_token_scale_dtype=e8m0, output_dtype=FP32,
    )  # fmt: skip
    left = x.double() * powers_of_two(rows).repeat_interleave(32, 1)
    right = VALUES[E2M1][weight] * powers_of_two(scale).repeat_interleave(32, 1)
    assert_rounds(y, product(left, right), atol=1e-4)


def test_float8_weights(ascend950):
    x, weight = floats(M, 40, dtype=BF16), floats(EXPERTS, 40, 9, dtype=E4M3)
    scale = powers(EXPERTS, 9).to(BF16)
    y = joined([x], [weight], antiquant_scale=[scale])
    assert_rounds(y, product(x, weight.double() * scale[:, None]))


def test_adding_weight_gradients(tier):
    x, dy, total = floats(M, 19, dtype=BF16), floats(M, 35, dtype=BF16), floats(EXPERTS, 19, 35)
    pairs = zip(x.double().split(SIZES), dy.double().split(SIZES), strict=True)
    exact = total + torch.stack([a.T @ b for a, b in pairs])
    total, operands = total.npu(), (x.npu(), dy.npu(), torch.tensor(ENDS).npu())
    assert_rounds(torch_npu.npu_grouped_matmul_add(total, *operands), exact)
    torch_npu.npu_grouped_matmul_add_(total.flatten(0, 1), *operands)
    assert_rounds(total, exact)


def groups(*values, form=0):
    return {"group_list": torch.tensor(values).npu(), "group_list_type": form}


def int8(**changes):
    operands = {"x": [ones(4, 8, dtype=INT8)], "weight": [ones(2, 8, 6, dtype=INT8)]}
    return operands | {"output_dtype": INT32} | changes


def usual():
    operands = {"x": [ones(4, 8)], "weight": [ones(2, 8, 6)]}
    return operands | groups(1, 4) | {"split_item": 2, "group_type": 0}


@refusals(("changes", "message"), [
    (lambda: {"weight": []}, "neither x nor weight could be empty"),
    (lambda: {"group_type": None}, "Requires manual passing group_type"),
    (lambda: {"group_type": 1}, "The group type must be -1, 0 or 2"),
    (lambda: {"group_type": -1}, "group_type -1 needs split_item 0 or 1"),
    (lambda: {"group_type": 2}, "one weight of 2 dimensions"),
    (lambda: {"split_item": 4}, "Invalid value of split_item [4]"),
    (lambda: {"group_list": None}, "the num of x tensors must equal the num of weights"),
    (lambda: {"group_list": torch.tensor([1, 4])}, "Expected all tensors to be on the same device"),
    (lambda: groups(4), "an entry for each of the 2 weights, but has 1"),
    (lambda: groups(3, 1), OfValues("cumulative ends, so entry 1 must be at least 3, but got 1")),
    (lambda: groups(1, 5), OfValues("within the 4 rows of x, but group 1 takes 4 from 1")),
    (lambda: groups(-1, 5, form=1), OfValues("sizes, so entry 0 must be at least 0")),
    (lambda: groups(1, 2**63 - 1, form=1), OfValues("within the 4 rows of x")),
    (lambda: groups([0, 4], form=2), "group_list_type 2 needs an int8 x"),
    (lambda: int8(**groups([2, 4], form=2)), OfValues("one of the 2 weights, but entry 0 names 2")),
    (lambda: {"x": [ones(2, 8), ones(2, 8)]}, OfValues("must give the number of rows of each")),
    (lambda: {"x": [ones(4, 7)]}, "x and weight must have the same K"),
    (lambda: {"x": [ones(4, 8, dtype=FP16)]}, "but got float16 and float32"),
    (lambda: {"weight": [ones(8, 6), ones(8, 5)]}, "the weights must have one N"),
    (lambda: {"weight": [ones(2, 8, 65536)]}, "last dimension of weight must be at most"),
    (lambda: {"bias": [ones(6)]}, "bias must have shape [2, 6]"),
    (lambda: {"scale": [ones(2, 6)]}, "scale must be None for a float x"),
    (lambda: {"act_type": 1}, "per_token_scale is needed for act_type"),
    (lambda: {"act_type": 3}, "act_type must be one of 0, 1, 2, 4, 5"),
    (lambda: {"activation_input": [ones(1)]}, "activation_input must be None"),
    (lambda: int8(output_dtype=FP16), "scale is needed unless output_dtype is int32"),
    (lambda: int8(x=[ones(4, 8, dtype=FP16)]), "antiquant_scale is needed"),
    (lambda: int8(output_dtype=FP16, scale=[ones(2, 6)], per_token_scale=[ones(3)]), "shape [4]"),
])  # fmt: skip
def test_bad_input(changes, message):
    assert_refuses("npu_grouped_matmul", usual() | changes(), message)


@refusals(("changes", "message"), [
    (lambda: {"offset": [ones(2, 6)]}, "offset is not implemented"),
    (lambda: int8(x_dtype=torch_npu.hifloat8, output_dtype=FP16, group_type=2), "only for one x"),
])  # fmt: skip
def test_what_is_not_implemented(changes, message):
    assert_refuses("npu_grouped_matmul", usual() | changes(), message, NotImplementedError)


@refusals(("name", "changes", "message"), [
    (".List", lambda: {"group_type": 2}, "need group_list as a tensor"),
    ("_add_", lambda: {"self": single(2, 4, 3)}, "self must have shape [2, 3, 4] or [6, 4]"),
])  # fmt: skip
def test_bad_input_of_the_other_forms(name, changes, message):
    name = f"npu.npu_grouped_matmul{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


def gradients():
    return call(single(2, 3, 4), half(5, 3), half(5, 4), ends())


def experts(group_list, **kwargs):
    return call([half(5, 8)], [half(2, 8, 6)], group_list=group_list, split_item=2, **kwargs)


SAMPLES = {
    "npu.npu_grouped_matmul": lambda: experts(ends(), group_type=0),
    "npu.npu_grouped_matmul.List": lambda: experts([2, 5]),
    "npu.npu_grouped_matmul_add": gradients,
    "npu.npu_grouped_matmul_add_": gradients,
}
