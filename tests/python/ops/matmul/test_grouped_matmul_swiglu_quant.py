import pytest
import torch
import torch.nn.functional as F
import torch_npu
from float64_checks import assert_rounds, swiglu
from low_precision import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT8,
    NZ,
    assert_same,
    integers,
    moved,
    pack_int4,
    powers_of_two,
    words_of,
)
from ragged_experts import ENDS, EXPERT_OF_ROW, EXPERTS, SIZES, M, floats, powers, product
from samples import assert_sample_refuses, call, half, int8, int32, on_950, single


def run(name, *arguments, **options):
    named = {key: moved(value, "npu") for key, value in options.items()}
    return getattr(torch_npu, name)(*moved(arguments, "npu"), **named)


def nz(weight):
    return torch_npu.npu_format_cast(weight.npu(), NZ)


def tiles(weight, width):
    return weight.unflatten(2, (-1, width)).unflatten(1, (-1, 16)).permute(0, 3, 1, 2, 4)


def assert_quantises(results, exact):
    codes, scales = (result.cpu() for result in results[:2])
    steps = exact.abs().amax(1) / 127
    torch.testing.assert_close(scales[:M].double(), steps, rtol=2e-5, atol=0)
    assert codes.dtype == INT8
    assert (codes[:M] - exact / steps[:, None]).abs().max() < 0.51
    assert not codes[M:].any()
    assert not scales[M:].any()


@pytest.mark.parametrize("form", ["nz", "tiles", "view"])
def test_swiglu_a8w8(tier, form):
    x, weight = integers(M + 3, 48), integers(EXPERTS, 48, 96)
    scale, rows = powers(EXPERTS, 96), torch.rand(M + 3) / 50
    exact = swiglu(product(x[:M], weight) * scale[EXPERT_OF_ROW] * rows[:M, None])
    given = tiles(weight, 32).contiguous() if form == "tiles" else nz(weight)
    given = given.view(EXPERTS, 3, 3, 16, 32) if form == "view" else given
    name = "npu_grouped_matmul_swiglu_quant"
    *first, offset = run(name, x, given, torch.tensor(ENDS), scale, rows)
    second = run(f"{name}_v2", x, [given], [scale], rows, torch.tensor(SIZES), group_list_type=1)
    for codes, scales in (first, second):
        assert_quantises((codes[:M], scales[:M]), exact)
        assert scales[M:].isnan().all()
    assert offset.isnan()


def test_swiglu_int4(tier):
    name, ends = "npu_grouped_matmul_swiglu_quant_v2", torch.tensor(ENDS)
    x, weight, rows = integers(M, 48), integers(EXPERTS, 48, 128, limit=8), torch.rand(M) / 9
    scale = powers(EXPERTS, 2, 128)
    scaled = weight * scale.repeat_interleave(24, 1)
    results = run(
        name, x, [pack_int4(weight)], [words_of(scale)], rows, ends,
        weight_assist_matrix=[8 * scaled.sum(1)], dequant_mode=1,
    )  # fmt: skip
    assert_quantises(results, swiglu(product(x, scaled) * rows[:, None]))

    x, scale, smoothing = integers(M, 48, limit=8), scale[:, 0], torch.rand(EXPERTS, 64)
    packed = pack_int4(tiles(weight, 64))
    results = run(name, pack_int4(x), [packed], [scale], rows, ends, smooth_scale=smoothing)
    exact = swiglu(product(x, weight * scale[:, None]) * rows[:, None])
    assert_quantises(results, exact * smoothing[EXPERT_OF_ROW])


def test_swiglu_microscaled(ascend950):
    x, weight = floats(M, 64, dtype=E4M3), floats(EXPERTS, 64, 128, dtype=E4M3)
    scale, rows = torch.full((EXPERTS, 1, 128, 2), 128).byte(), torch.full((M, 1, 2), 125).byte()
    e8m0 = torch_npu.float8_e8m0fnu
    codes, scales = run(
        "npu_grouped_matmul_swiglu_quant_v2", x, [weight], [scale], rows, torch.tensor(ENDS),
        dequant_mode=2, quant_mode=2, quant_dtype=E4M3, weight_scale_dtype=e8m0, x_scale_dtype=e8m0,
    )  # fmt: skip
    steps = powers_of_two(scales.cpu().view(torch.uint8)).flatten(1).repeat_interleave(32, 1)
    exact = swiglu(product(x, weight) / 2)
    # A block's largest element may saturate, from just under 512 to 448.
    torch.testing.assert_close(codes.cpu().double() * steps, exact, rtol=0.13, atol=1e-5)


@pytest.mark.parametrize("int4", [False, True])
def test_finalize_routing(tier, int4):
    x, weight = integers(M + 2, 48), integers(EXPERTS, 48, 128, limit=8)
    scale, rows, logit = powers(EXPERTS, 128), torch.rand(M + 2), torch.rand(M + 2)
    index, shared = F.pad(torch.randint(30, (M,)), (0, 2), value=-1), floats(7, 128, dtype=BF16)
    scaled = weight * scale[:, None]
    options = {"scale": words_of(scale)[:, None], "bias": 8 * scaled.sum(1)}
    y = run(
        "npu_grouped_matmul_finalize_routing", x, pack_int4(weight) if int4 else nz(weight),
        torch.tensor(SIZES), pertoken_scale=rows, logit=logit, row_index=index, output_bs=31,
        shared_input=shared, shared_input_weight=0.5, shared_input_offset=24,
        **options if int4 else {"scale": scale},
    )  # fmt: skip
    exact = torch.zeros(31, 128, dtype=torch.float64)
    for row, result in enumerate(product(x[:M], scaled)):
        exact[index[row]] += result * rows[row] * logit[row]
    exact[24:] += shared / 2
    assert_rounds(y, exact, atol=1e-4)


def test_adding_weight_gradients(tier):
    x, dy, total = floats(M, 19, dtype=BF16), floats(M, 35, dtype=BF16), floats(EXPERTS, 19, 35)
    pairs = zip(x.double().split(SIZES), dy.double().split(SIZES), strict=True)
    exact = total + torch.stack([a.T @ b for a, b in pairs])
    total = total.npu()
    assert_rounds(run("npu_grouped_matmul_add", total, x, dy, torch.tensor(ENDS)), exact)
    run("npu_grouped_matmul_add_", total.flatten(0, 1), x, dy, torch.tensor(ENDS))
    assert_rounds(total, exact)


CURVES = {"gelu": F.gelu, "relu": F.relu, "silu": F.silu}
CURVES["fastgelu"] = lambda x: x * torch.sigmoid(1.702 * x)


def assert_near(actual, exact):
    """The hidden layer was rounded too."""
    tolerance = torch.finfo(actual.dtype).eps * exact.abs().max()
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("activation", CURVES)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_ffn_with_experts(tier, activation, dtype):
    x, w1, w2 = (floats(*s, dtype=dtype) for s in [(M, 21), (EXPERTS, 21, 35), (EXPERTS, 35, 21)])
    b1, b2 = (floats(EXPERTS, n, dtype=FP16 if dtype == FP16 else FP32) for n in (35, 21))
    exact = product(CURVES[activation](product(x, w1) + b1[EXPERT_OF_ROW]), w2) + b2[EXPERT_OF_ROW]
    for groups in ({"expert_tokens": SIZES}, {"expert_tokens_index": ENDS}):
        assert_near(run("npu_ffn", x, w1, w2, activation, bias1=b1, bias2=b2, **groups), exact)


@pytest.mark.parametrize(
    ("name", "curve"), [("geglu", F.gelu), ("swiglu", F.silu), ("reglu", F.relu)]
)
def test_gated_ffn(name, curve):
    x, w1, w2 = (floats(*shape, dtype=FP16) for shape in [(2, 3, 21), (21, 34), (17, 21)])
    gate, value = (x.double() @ w1.double()).chunk(2, -1)
    assert_near(run("npu_ffn", x, w1, w2, name, inner_precise=1), curve(gate) * value @ w2.double())


def test_ffn_with_int8_weights():
    x, w1, w2 = floats(5, 21, dtype=FP16), integers(21, 35), integers(35, 21)
    s1, s2, o1, o2 = (t.half() for t in (powers(35), powers(21), integers(35), integers(21)))
    y = run(
        "npu_ffn", x, w1, w2, "silu", antiquant_scale1=s1, antiquant_scale2=s2,
        antiquant_offset1=o1, antiquant_offset2=o2,
    )  # fmt: skip
    assert_near(y, F.silu(x.double() @ ((w1 + o1.double()) * s1)) @ ((w2 + o2.double()) * s2))


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_quantised_ffn(dtype):
    x, w1, w2 = integers(M, 9, limit=4), integers(EXPERTS, 9, 35, limit=4), integers(EXPERTS, 35, 9)
    d1, d2, scale = powers(EXPERTS, 35) * 128, powers(EXPERTS, 9), powers(EXPERTS, 35) * 512
    offset, bias = integers(EXPERTS, limit=9).float(), integers(EXPERTS, 35, limit=9).int()
    held = words_of if dtype == FP16 else torch.Tensor.bfloat16
    y = run(
        "npu_ffn", x, w1, w2, "relu", expert_tokens=SIZES, bias1=bias, scale=scale, offset=offset,
        deq_scale1=held(d1), deq_scale2=held(d2), output_dtype=dtype,
    )  # fmt: skip
    hidden = (product(x, w1) + bias[EXPERT_OF_ROW]).relu() * (d1 * scale)[EXPERT_OF_ROW]
    hidden = (hidden + offset[EXPERT_OF_ROW, None]).round().clamp(-128, 127)
    assert_same(y, (product(hidden, w2) * d2[EXPERT_OF_ROW]).to(dtype))


def ends():
    return int32(2, 5).long()


def gradients():
    return call(single(2, 3, 4), half(5, 3), half(5, 4), ends())


def experts(group_list, **kwargs):
    return call([half(5, 8)], [half(2, 8, 6)], group_list=group_list, split_item=2, **kwargs)


SAMPLES = {
    "npu.npu_grouped_matmul": lambda: experts(ends(), group_type=0),
    "npu.npu_grouped_matmul.List": lambda: experts([2, 5]),
    "npu.npu_grouped_matmul_swiglu_quant": on_950(
        lambda: call(int8(5, 8), int8(2, 8, 6), ends(), single(2, 6), single(5))
    ),
    "npu.npu_grouped_matmul_swiglu_quant_v2": on_950(
        lambda: call(int8(5, 8), [int8(2, 8, 6)], [single(2, 6)], single(5), ends())
    ),
    "npu.npu_grouped_matmul_finalize_routing": on_950(
        lambda: call(
            int8(5, 8), int8(2, 8, 6), ends(), scale=single(2, 6), logit=single(5), output_bs=3,
            row_index=int32(0, 1, 2, 0, 1), shared_input=half(2, 6).to(BF16), group_list_type=0,
        )
    ),
    "npu.npu_grouped_matmul_add": gradients,
    "npu.npu_grouped_matmul_add_": gradients,
    "npu.npu_ffn": lambda: call(
        half(5, 8), half(2, 8, 6), half(2, 6, 8), "gelu", expert_tokens=[2, 3], bias1=half(2, 6)
    ),
}  # fmt: skip


@pytest.mark.parametrize(("name", "changes", "message"), [
    ("swiglu_quant", lambda: {"group_list": int32(2, 6).long()}, "within the 5 rows of x"),
    ("swiglu_quant", lambda: {"x_scale": single(4)}, "x_scale must have shape [5]"),
    ("swiglu_quant_v2", lambda: {"dequant_mode": 2}, "needs dequant_mode 0 and quant_mode 0"),
    ("swiglu_quant_v2", lambda: {"smooth_scale": single(2)}, "must be None but for an int4 x"),
    ("finalize_routing", lambda: {"row_index": int32(0, 1, 3, 0, 1)}, "from 0 to 2, but got 3"),
    ("finalize_routing", lambda: {"shared_input_offset": 2}, "must fit in the 3 of the result"),
    ("add_", lambda: {"self": single(2, 4, 3)}, "self must have shape [2, 3, 4] or [6, 4]"),
])  # fmt: skip
def test_refusals(ascend950, name, changes, message):
    assert_sample_refuses(SAMPLES, f"npu_grouped_matmul_{name}", changes(), message)


@pytest.mark.parametrize(("name", "changes", "message"), [
    ("npu_grouped_matmul_swiglu_quant", dict, "an int8 weight must be in the NZ format"),
    ("npu_ffn", lambda: {"expert_tokens": [2, 2]}, "must add up to the 5 of x, but got 4"),
    ("npu_ffn", lambda: {"activation": "swiglu"}, "no experts and inner_precise 1"),
    ("npu_ffn", lambda: {"scale": single(2)}, "scale must be None but for an int8 x"),
    ("npu_ffn", lambda: {"weight2": half(2, 6, 7)}, "weight2 must have the 8 columns of x"),
])  # fmt: skip
def test_refusals_on_the_default_chip(name, changes, message):
    assert_sample_refuses(SAMPLES, name, changes(), message)
