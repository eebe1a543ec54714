import itertools

import pytest
import samples
import torch
import torch_npu
from low_precision import call
from refusals import OfValues, assert_refuses, refusals
from routing_reference import choices
from samples import arguments_of, int32, on_950, single


@pytest.mark.parametrize("by_token", [0, 1])
def test_update_expert(ascend950, by_token):
    table = torch.tensor([[1, 7, 0, 0], [3, 1, 2, 3], [2, 5, 6, 0]]).int()
    ids, scales, threshold = torch.randint(3, (9, 2)), torch.rand(9, 2), torch.tensor([0.3, 0.5])
    active = torch.arange(9) < 7
    balanced, kept = call(
        torch_npu.npu_moe_update_expert, ids, table, expert_scales=scales, active_mask=active,
        pruning_threshold=threshold, local_rank_id=6, world_size=8, balance_mode=by_token,
    )  # fmt: skip
    for token, choice in itertools.product(range(9), range(2)):
        count, *replicas = table[ids[token, choice]].tolist()
        # Rank 6 of 8 lies in the last half, and in the last third.
        assert balanced[token, choice] == replicas[token % count if by_token else count - 1]
        weighs = scales[token, choice] >= threshold[choice] * scales[token].sum()
        assert kept[token, choice] == (weighs and token < 7)


SAMPLES = {
    "npu.npu_moe_update_expert": on_950(
        lambda: samples.call(
            choices(),
            int32([1, 0, 0], [2, 1, 2], [1, 3, 0]),
            expert_scales=single(2, 2),
            pruning_threshold=single(2),
            local_rank_id=1,
            world_size=2,
        )
    ),
}


@refusals(
    ("changes", "message"),
    [
        (lambda: {"eplb_table": int32([1, 0], [2, 1], [1, 3])}, OfValues("1 to 1 replicas")),
        (lambda: {"expert_ids": choices() + 1}, OfValues("from 0 to 2, but got 3")),
    ],
)
def test_refusals(changes, message, ascend950):
    name = "npu.npu_moe_update_expert"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
