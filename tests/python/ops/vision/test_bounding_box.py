import math

import samples
import torch
import torch_npu
from box_reference import boxes, exactly, rows
from float64_checks import assert_rounds
from low_precision import INT32, call, ones
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, int32


def test_box_codes():
    anchors, truth = boxes(9), boxes(9)
    means, stds = [0.5, 0.25, 0, -1], [0.1, 0.2, 0.3, 0.4]
    expected = [
        [(t[i] + t[i + 2] - a[i] - a[i + 2]) / 2 / (a[i + 2] - a[i] + 1) for i in (0, 1)]
        + [math.log((t[i + 2] - t[i] + 1) / (a[i + 2] - a[i] + 1)) for i in (0, 1)]
        for a, t in zip(anchors.tolist(), truth.tolist(), strict=True)
    ]
    deltas = call(torch_npu.npu_bounding_box_encode, anchors, truth, *means, *stds)
    assert_rounds(deltas, (exactly(expected) - exactly(means)) / exactly(stds))
    decoded = call(
        torch_npu.npu_bounding_box_decode, anchors, deltas, *means, *stds, [15, 20], 0.01
    )
    assert_rounds(decoded, truth.double().minimum(exactly([19, 14, 19, 14])), atol=1e-5)
    grown = call(
        torch_npu.npu_bounding_box_decode,
        *torch.tensor([[[10.0, 10, 13, 13]], [[0, 0, 9, -9]]]),
        *[0] * 4, *[1] * 4, [99, 99], 0.5,
    )  # fmt: skip
    assert_rounds(grown, exactly([[8, 11, 15, 12]]))


def test_yolo_codes_and_flags():
    anchors = torch.tensor([[0.0, 0, 4, 2], [0, 0, 2, 2]])
    truth = torch.tensor([[2.0, 0, 4, 6], [9, 0, 9, 1]])
    codes = call(torch_npu.npu_yolo_boxes_encode, anchors, truth, torch.tensor([8, 2], dtype=INT32))
    logs = [math.log(ratio) for ratio in (0.5, 3, 1e-6, 0.5)]
    assert_rounds(codes, exactly([[0.625, 0.75, *logs[:2]], [1 - 1e-6, 0.25, *logs[2:]]]))
    flags = call(torch_npu.npu_anchor_response_flags, truth, [2, 3], [4, 2], 2)
    assert flags.view(2, 3, 2).tolist() == [[[0, 0], [0, 0], [1, 1]], [[1, 1], [0, 0], [0, 0]]]


SAMPLES = {
    "npu.npu_bounding_box_encode": lambda: samples.call(rows(3), rows(3), *[1] * 8),
    "npu.npu_bounding_box_decode": lambda: samples.call(rows(3), rows(3), *[1] * 8, [9, 9], 0.1),
    "npu.npu_yolo_boxes_encode": lambda: samples.call(rows(2), rows(2), int32(2, 4)),
    "npu.npu_anchor_response_flags": lambda: samples.call(rows(3), [4, 4], [8, 8], 2),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("bounding_box_encode", lambda: {"stds2": 1e39}, "stds2 must fit float32"),
        ("anchor_response_flags", lambda: {"self": 33 * ones(1, 4)}, OfValues("0 to 3, but got 4")),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
