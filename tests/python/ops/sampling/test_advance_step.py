import pytest
import torch
import torch_npu
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call
from serving_reference import npu

from foothill import HazardError, HazardWarning


def longs(*values):
    return torch.tensor(values)


def step():
    state = longs(9, 9, 9), longs([70], [71]), longs(9, 9, 9), longs(3, 4, 9), longs(9, 9, 9)
    # Each row is the first plus its offset, or the call would be a hazard.
    return call(*npu((*state, longs([5, 2], [7, 4], [9, 6]))), 3, 2, 4)


def test_advance_step(checks):
    args, _ = step()
    torch_npu.npu_advance_step_flashattn(*args)
    assert [args[i].tolist() for i in (0, 2, 3, 4)] == [
        [70, 71, 0],
        [3, 4, 0],
        [4, 5, 9],
        [5 * 4 + 3, 4 * 4, -1],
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
    assert args[4].tolist() == [5 * 4 + 3, -1, 9]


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
    "npu.npu_advance_step_flashattn": step,
}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "npu.npu_advance_step_flashattn",
            {"seq_lens": longs(3, 8, 0)},
            OfValues("a column for position 8"),
        ),
        ("npu.npu_advance_step_flashattn", {"num_queries": 3}, "from 1 to 2, but got 3"),
    ],
)
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
