import pytest
import torch
import torch.nn.functional as F
from low_precision import (
    BF16,
    FP16,
    FP32,
    assert_same,
    integers,
    words_of,
)
from ragged_experts import (
    ENDS,
    EXPERT_OF_ROW,
    EXPERTS,
    SIZES,
    M,
    floats,
    powers,
    product,
    run,
)
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, single

ACTIVATIONS = {"gelu": F.gelu, "relu": F.relu, "silu": F.silu}
ACTIVATIONS["fastgelu"] = lambda x: x * torch.sigmoid(1.702 * x)


def assert_near(actual, exact):
    """The hidden layer was rounded too."""
    tolerance = torch.finfo(actual.dtype).eps * exact.abs().max()
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_ffn_with_experts(tier, activation, dtype):
    x, w1, w2 = (floats(*s, dtype=dtype) for s in [(M, 21), (EXPERTS, 21, 35), (EXPERTS, 35, 21)])
    b1, b2 = (floats(EXPERTS, n, dtype=FP16 if dtype == FP16 else FP32) for n in (35, 21))
    exact = (
        product(ACTIVATIONS[activation](product(x, w1) + b1[EXPERT_OF_ROW]), w2) + b2[EXPERT_OF_ROW]
    )
    for groups in ({"expert_tokens": SIZES}, {"expert_tokens_index": ENDS}):
        assert_near(run("npu_ffn", x, w1, w2, activation, bias1=b1, bias2=b2, **groups), exact)


@pytest.mark.parametrize(
    ("name", "activation"), [("geglu", F.gelu), ("swiglu", F.silu), ("reglu", F.relu)]
)
def test_gated_ffn(name, activation):
    x, w1, w2 = (floats(*shape, dtype=FP16) for shape in [(2, 3, 21), (21, 34), (17, 21)])
    gate, value = (x.double() @ w1.double()).chunk(2, -1)
    assert_near(
        run("npu_ffn", x, w1, w2, name, inner_precise=1), activation(gate) * value @ w2.double()
    )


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


@refusals(("changes", "message"), [
    (lambda: {"expert_tokens": [2, 2]}, "must add up to the 5 of x, but got 4"),
    (lambda: {"activation": "swiglu"}, "no experts and inner_precise 1"),
    (lambda: {"scale": single(2)}, "scale must be None but for an int8 x"),
    (lambda: {"weight2": half(2, 6, 7)}, "weight2 must have the 8 columns of x"),
])  # fmt: skip
def test_bad_input(changes, message):
    name = "npu.npu_ffn"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


SAMPLES = {
    "npu.npu_ffn": lambda: call(
        half(5, 8), half(2, 8, 6), half(2, 6, 8), "gelu", expert_tokens=[2, 3], bias1=half(2, 6)
    ),
}
