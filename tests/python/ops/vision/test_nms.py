import pytest
import samples
import torch
import torch_npu
from box_reference import boxes, iou, rows
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, single


def greedy(corners, scores, least_score, most_iou):
    left = sorted((i for i, s in enumerate(scores) if s > least_score), key=lambda i: -scores[i])
    while left:
        yield (best := left.pop(0))
        left = [i for i in left if iou(corners[i], corners[best]) <= most_iou]


@pytest.mark.parametrize("most", [3, 50])
def test_nms(most):
    corners, scores = boxes(41), torch.rand(41)
    kept = list(greedy(corners.tolist(), scores.tolist(), 0.25, 0.3))[:most]
    corners[::2] = corners[::2].roll(2, 1)
    thresholds = torch.tensor([0.3, 0.25])
    selected, count = call(torch_npu.npu_nms_v4, corners, scores, most, *thresholds)
    assert count == len(kept) and selected.tolist() == kept + [0] * (most - len(kept))


def test_nms_with_mask():
    rows = torch.cat([boxes(41), torch.linspace(1, 0.1, 41)[:, None]], 1)
    kept = list(greedy(rows[:, :4].tolist(), rows[:, 4].tolist(), 0, 0.3))
    same, order, mask = call(torch_npu.npu_nms_with_mask, rows, 0.3)
    assert torch.equal(same, rows) and order.tolist() == list(range(41))
    assert mask.nonzero().flatten().tolist() == kept and len(kept) < 41


@pytest.mark.parametrize(("sets", "most"), [(1, 5), (3, 20)])
def test_batch_nms(sets, most):
    corners, scores = boxes(2, 17, sets), torch.rand(2, 17, 3)
    *parts, counts = call(torch_npu.npu_batch_nms, corners, scores, 0.5, 0.2, 4, most)
    for image in range(2):
        found = []
        for kind in range(3):
            own, score = corners[image, :, kind % sets].tolist(), scores[image, :, kind].tolist()
            found += [[*own[i], score[i], kind] for i in greedy(own, score, 0.5, 0.2)][:4]
        found = sorted(found, key=lambda row: -row[4])[:most]
        assert counts[image] == len(found)
        rows = torch.column_stack([part[image] for part in parts])
        assert rows.tolist() == found + [[0] * 6] * (most - len(found))


SAMPLES = {
    "npu.npu_nms_v4": lambda: samples.call(rows(3), single(3), 2, *single(2) / 4),
    "npu.npu_nms_with_mask": lambda: samples.call(single(3, 5), 0.5),
    "npu.npu_batch_nms": lambda: samples.call(single(2, 3, 1, 4), single(2, 3, 2), 0.5, 0.5, 2, 3),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("nms_with_mask", lambda: {"input": ones(2, 4)}, "input must have shape"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
