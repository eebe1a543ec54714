import math

import pytest
import torch
import torch_npu
from float64_checks import every_float
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int32
from serving_reference import ints, normal, npu


def nucleus(row, k, p):
    """The columns that pass, likeliest first, and their probabilities."""
    columns = sorted(range(len(row)), key=lambda j: -row[j])[:k]
    probs = row[columns].double().softmax(0).tolist()
    count = max(1, sum(sum(probs[:i]) < float(p) for i in range(k)))
    return columns[:count], probs[:count]


@every_float
@pytest.mark.parametrize("given", ["k", "p", "kp"])
def test_top_k_top_p(tier, given, dtype):
    logits = torch.stack([torch.randperm(37) / 8 for _ in range(4)]).to(dtype)
    k, p = ints(1, 9, 37, 20), torch.tensor([0.5, 0.75, 0.0, 1.0], dtype=dtype)
    out = torch_npu.npu_top_k_top_p(
        logits.npu(), **npu({name: {"k": k, "p": p}[name] for name in given})
    )
    expected = torch.full_like(logits, -math.inf)
    for i, row in enumerate(logits):
        columns, _ = nucleus(row, k[i] if "k" in given else 37, p[i] if "p" in given else 1)
        expected[i, columns] = row[columns]
    assert torch.equal(out.cpu(), expected)


def test_top_k_keeps_ties():
    out = torch_npu.npu_top_k_top_p(torch.tensor([[2.0, 1, 3, 2]]).npu(), k=int32(2))
    assert out.tolist() == [[2, -math.inf, 3, 2]]


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_top_p_drops_nothing_from_a_row_without_probabilities(tier, odd):
    logits = torch.randn(1, 301)
    logits[0, 200] = odd
    out = torch_npu.npu_top_k_top_p(logits.npu(), torch.tensor([0.5]).npu())
    torch.testing.assert_close(out.cpu(), logits, rtol=0, atol=0, equal_nan=True)


def test_top_p_alone_on_a_long_row(tier):
    logits = torch.randperm(5003)[None] / 512
    out = torch_npu.npu_top_k_top_p(logits.npu(), torch.tensor([0.75]).npu()).cpu()
    ascending = logits[0].double().sort().values
    least = ascending[ascending.softmax(0).cumsum(0) > 0.25][0]
    assert torch.equal(out, logits.masked_fill(logits < least, -math.inf))


def test_sampling_with_given_noise(tier):
    logits, q = torch.randn(4, 37), torch.rand(4, 37) ** 4
    k, p, least = ints(9, 0, 2000, 20), torch.tensor([0.9, 0.8, 0, 1]), torch.tensor([0, 0, 0, 0.3])
    chosen, kept = torch_npu.npu_top_k_top_p_sample(
        *npu((logits, k, p, q)), is_need_logits=True, min_ps=least.npu()
    )
    for i, row in enumerate(logits):
        columns, probs = nucleus(row, [9, 37, 37, 20][i], p[i])
        ratios = [c / (q[i, j] + 1e-8) for j, c in enumerate(probs) if c >= least[i] * probs[0]]
        assert chosen[i] == columns[ratios.index(max(ratios))]
        assert kept[i].isfinite().nonzero().flatten().tolist() == sorted(columns[: len(ratios)])
    assert torch.equal(kept.amax(1).cpu(), logits.amax(1))


def test_sampling_draws_in_proportion():
    inputs = torch.tensor([0.1, 0.6, 0.3]).expand(300, 3), ints(2).expand(300), torch.ones(300)

    def draw():
        generator = torch.Generator("npu").manual_seed(5)
        options = {"input_is_logits": False, "post_sample": "multiNomial", "generator": generator}
        return torch_npu.npu_top_k_top_p_sample(*npu(inputs), **options)[0].cpu()

    chosen = draw()
    assert chosen.bincount()[0] == 0 and 170 < chosen.bincount()[1] < 230
    assert torch.equal(chosen, draw())


SAMPLES = {
    "npu.npu_top_k_top_p": lambda: call(half(2, 8), half(2).abs(), int32(3, 8)),
    "npu.npu_top_k_top_p_sample": lambda: call(half(2, 8), int32(3, 8), half(2).abs()),
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_top_k_top_p", {"k": ints(1, 9)}, OfValues("from 1 to 8, but got 9")),
    ("npu.npu_top_k_top_p", {"k": None, "p": None}, "both are None"),
    ("npu.npu_top_k_top_p_sample", {"q": normal(2, 8)}, "q must be float32"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
