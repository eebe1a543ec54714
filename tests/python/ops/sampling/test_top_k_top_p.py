import math

import pytest
import torch
import torch_npu
from float64_checks import every_float
from samples import call, half, int32
from serving_reference import check_refusal, ints, normal, npu, refusal_rows

from foothill import HazardError, HazardWarning


def longs(*values):
    return torch.tensor(values)


def nucleus(row, k, p):
    """The columns that pass, likeliest first, and their probabilities."""
    columns = sorted(range(len(row)), key=lambda j: -row[j])[:k]
    chances = row[columns].double().softmax(0).tolist()
    count = max(1, sum(sum(chances[:i]) < float(p) for i in range(k)))
    return columns[:count], chances[:count]


@every_float
@pytest.mark.parametrize("given", ["k", "p", "kp"])
def test_top_k_top_p(given, dtype):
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


def test_sampling_with_given_noise():
    logits, q = torch.randn(4, 37), torch.rand(4, 37) ** 4
    k, p, least = ints(9, 0, 2000, 20), torch.tensor([0.9, 0.8, 0, 1]), torch.tensor([0, 0, 0, 0.3])
    chosen, kept = torch_npu.npu_top_k_top_p_sample(
        *npu((logits, k, p, q)), is_need_logits=True, min_ps=least.npu()
    )
    for i, row in enumerate(logits):
        columns, chances = nucleus(row, [9, 37, 37, 20][i], p[i])
        ratios = [c / (q[i, j] + 1e-8) for j, c in enumerate(chances) if c >= least[i] * chances[0]]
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


def step():
    state = longs(9, 9, 9), longs([70], [71]), longs(9, 9, 9), longs(3, 4, 9), longs(9, 9, 9)
    return call(*npu((*state, torch.arange(6).view(3, 2))), 3, 2, 4)


def test_advance_step(checks):
    args, _ = step()
    torch_npu.npu_advance_step_flashattn(*args)
    assert [args[i].tolist() for i in (0, 2, 3, 4)] == [
        [70, 71, 0],
        [3, 4, 0],
        [4, 5, 9],
        [3, 12, -1],
    ]


def test_advance_step_reads_the_first_row_of_its_table(checks):
    args = list(step()[0])
    args[5] = longs([5, 2], [7, 3], [0, 1]).npu()
    with pytest.raises(HazardError, match="query 1 gets slot 16 where its own row gives 12"):
        torch_npu.npu_advance_step_flashattn(*args)
    assert args[4].tolist() == [9, 9, 9]
    checks("off")
    torch_npu.npu_advance_step_flashattn(*args)
    assert args[4].tolist() == [5 * 4 + 3, (2 + 2) * 4, -1]


def test_advance_step_clears_only_the_first_padding_row(checks):
    args = list(step()[0])
    args[1], args[7] = args[1][:1], 1
    checks("warn")
    with pytest.warns(HazardWarning, match="padding row 2, which keeps slot 9"):
        torch_npu.npu_advance_step_flashattn(*args)
    assert args[4].tolist() == [3, -1, 9]


def test_advance_step_with_speculation():
    tokens, positions, lengths, slots = torch.tensor(
        [[0] * 4, [1, 2, 0, 1], [0] * 4, [0] * 4]
    ).npu()
    sampled, table = npu((longs([70, 71], [72, -1]), longs([5, 2], [7, 3])))
    options = npu({"spec_token": longs([80], [81]), "accepted_num": longs(1, 0)})
    torch_npu.npu_advance_step_flashattn(
        tokens, sampled, positions, lengths, slots, table, 2, 2, 4, **options
    )
    assert tokens.tolist() == [71, 80, 72, 81] and positions.tolist() == [3, 4, 1, 2]
    assert lengths.tolist() == [4, 5, 2, 3] and slots.tolist() == [23, 8, 29, 30]


SAMPLES = {
    "npu.npu_top_k_top_p": lambda: call(half(2, 8), half(2).abs(), int32(3, 8)),
    "npu.npu_top_k_top_p_sample": lambda: call(half(2, 8), int32(3, 8), half(2).abs()),
    "npu.npu_advance_step_flashattn": step,
}


@refusal_rows([
    ("npu.npu_top_k_top_p", {"k": ints(1, 9)}, "from 1 to 8, but got 9"),
    ("npu.npu_top_k_top_p", {"k": None, "p": None}, "both are None"),
    ("npu.npu_top_k_top_p_sample", {"q": normal(2, 8)}, "q must be float32"),
    ("npu.npu_advance_step_flashattn", {"seq_lens": longs(3, 8, 0)}, "a column for position 8"),
    ("npu.npu_advance_step_flashattn", {"num_queries": 3}, "from 1 to 2, but got 3"),
])  # fmt: skip
def test_refusals(name, changes, message):
    check_refusal(SAMPLES, name, changes, message)
