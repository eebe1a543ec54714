import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import assert_same, call, ones
from refusals import OfValues, assert_refuses, refusals
from routing_reference import choices, ranked
from samples import arguments_of, half, int32, single, trained
from torch_npu import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax


@every_float
def test_gating_by_softmax(tier, dtype):
    x = torch.stack([torch.randperm(11) // 2 for _ in range(6)]).to(dtype).view(2, 3, 11)
    finished = torch.tensor([[False, True, False], [False, False, True]])
    y, experts, rows = call(npu_moe_gating_top_k_softmax, x, finished, 4)
    chosen = torch.tensor([[ranked(row)[:4] for row in batch] for batch in x.tolist()])
    assert_rounds(y, x.double().softmax(-1).gather(-1, chosen))
    assert_same(experts, chosen.masked_fill(finished[..., None], 11))
    assert rows.view(6, 4).tolist() == [[token + 6 * i for i in range(4)] for token in range(6)]


@every_float
@pytest.mark.parametrize("renorm", [0, 1])
def test_softmax_gate(tier, dtype, renorm):
    x, finished = torch.randn(2, 5, 19).to(dtype), torch.rand(2, 5) < 0.3
    y, experts, scores = call(
        torch_npu.npu_moe_gating_top_k_softmax_v2, x, k=3, finished=finished, renorm=renorm,
        output_softmax=True,
    )  # fmt: skip
    exact = x.double().softmax(-1)
    weights, best = (part[..., :3] for part in exact.sort(stable=True, descending=True))
    assert_rounds(y, weights / weights.sum(-1, keepdim=True) if renorm else weights)
    assert_same(experts, best.masked_fill(finished[..., None], 19))
    assert_rounds(scores, torch.empty(0).double() if renorm else exact)


def test_gating_ranks_nan_first_and_equal_logits_in_order(tier):
    x = torch.zeros(2, 300)
    x[0, [290, 7]], x[0, 100], x[1, :5] = torch.nan, torch.inf, -torch.inf
    experts = call(torch_npu.npu_moe_gating_top_k_softmax_v2, x, k=4, renorm=1)[1]
    assert experts.tolist() == [[7, 290, 100, 0], [5, 6, 7, 8]]


def choose(scores, k, group_size, kept, best_of):
    groups = [scores[i : i + group_size] for i in range(0, len(scores), group_size)]
    winners = ranked([sum(sorted(group)[-best_of:]) for group in groups])[:kept]
    return [i for i in ranked(scores) if i // group_size in winners][:k]


@every_float
@pytest.mark.parametrize("norm_type", [0, 1])
@pytest.mark.parametrize(("count", "kept", "mode"), [(1, 1, 0), (4, 2, 0), (4, 2, 1)])
def test_gating_by_groups(tier, dtype, norm_type, count, kept, mode):
    x, bias = torch.randn(9, 20).to(dtype), (torch.randn(20) / 9).to(dtype)
    options = {"k_group": kept, "group_count": count, "group_select_mode": mode}
    options |= {"norm_type": norm_type, "routed_scaling_factor": 2.5, "eps": 0.1}

    def normal(x):
        return x.sigmoid() if norm_type else x.softmax(1)

    biased = (normal(x.double()) + bias).tolist()
    chosen = torch.tensor([choose(row, 3, 20 // count, kept, mode + 1) for row in biased])

    def weights(x):
        y = normal(x).gather(1, chosen)
        return 2.5 * (y / (y.sum(1, keepdim=True) + 0.1) if norm_type else y)

    _, experts, scores = call(npu_moe_gating_top_k, x, 3, bias=bias, out_flag=True, **options)
    assert_same(experts, chosen)
    assert_rounds(scores, normal(x.double()))
    check_with_gradients(
        lambda x: npu_moe_gating_top_k(x, 3, bias=bias.npu(), **options)[0], weights, x
    )


def test_gating_by_a_table():
    x, ids, table = torch.randn(3, 8), torch.tensor([4, 0, 4]), torch.randint(8, (5, 2))
    y, experts, _ = call(npu_moe_gating_top_k, x, 2, input_ids=ids, tid2eid=table)
    assert_same(experts, table[ids])
    assert_rounds(y, x.double().softmax(1).gather(1, table[ids]))


def table():
    return int32([0, 1], [2, 8])


SAMPLES = {
    "npu.npu_moe_gating_top_k_softmax": lambda: samples.call(half(3, 8), k=2),
    "npu.npu_moe_gating_top_k_softmax_v2": lambda: samples.call(
        half(3, 8), k=2, output_softmax=True
    ),
    "npu.npu_moe_gating_top_k": lambda: samples.call(
        trained(half(3, 8)), 2, group_count=2, out_flag=True
    ),
    "npu.npu_moe_gating_top_k_backward": lambda: samples.call(single(2, 8), half(2, 2), choices()),
}
STATISTICS = {"npu.npu_moe_gating_top_k": {2}}
CONSTANTS = {"npu.npu_moe_gating_top_k": "bias"}


@refusals(
    ("name", "changes", "message"),
    [
        ("top_k_softmax", lambda: {"k": 9}, "The k should be in [0, 8]"),
        ("top_k_softmax", lambda: {"finished": ones(3)}, "finished must be bool"),
        ("top_k_softmax_v2", lambda: {"k": -1}, "The k should be in [0, 8], but got -1"),
        ("top_k", lambda: {"group_count": 3}, "group_count must divide the 8 experts"),
        ("top_k", lambda: {"k": 5}, "k must be from 1 to the 4 experts"),
        ("top_k", lambda: {"k_group": 3}, "k_group must be from 1 to group_count = 2"),
        (
            "top_k",
            lambda: {"input_ids": int32(0, 0, 2), "tid2eid": table()},
            OfValues("input_ids must be from 0"),
        ),
        (
            "top_k",
            lambda: {"input_ids": int32(0, 0, 1), "tid2eid": table()},
            OfValues("from 0 to 7, but got 8"),
        ),
        (
            "top_k_backward",
            lambda: {"expertIdx": choices() + 6},
            OfValues("expertIdx must be from 0 to 7"),
        ),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_moe_gating_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


@refusals(
    ("name", "changes", "message"),
    [
        ("top_k", lambda: {"renorm": 1}, "renorm"),
        ("top_k", lambda: {"norm_type": 2}, "norm_type 2"),
    ],
)
def test_what_is_not_implemented(name, changes, message):
    name = f"npu.npu_moe_gating_{name}"
    assert_refuses(
        name, arguments_of(name, SAMPLES[name]) | changes(), message, NotImplementedError
    )
