import math

import pytest
import samples
import torch
import torch_npu
from box_reference import area, boxes, exactly, iou, rows, shared
from float64_checks import assert_rounds, check_with_gradients
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, single, trained


@pytest.mark.parametrize("margin", [0, 0.01])
@pytest.mark.parametrize("mode", [0, 1])
def test_iou(mode, margin, request):
    def definition(a, b):
        both = shared(a, b, margin)
        return both / (area(*b, 0.01) + (0 if mode else area(*a, 0.01) - both))

    if margin:
        request.getfixturevalue("ascend950")
    found, truth = boxes(7), boxes(5)
    expected = exactly([[definition(a, b) for a in found.tolist()] for b in truth.tolist()])
    for operator in (torch_npu.npu_iou, torch_npu.npu_ptiou):
        assert_rounds(call(operator, found.half(), truth.half(), mode), expected)


def penalised(kind, a, b):
    """Of two boxes that are x, y, width and height."""
    p, q = ([x - w / 2, y - h / 2, x + w / 2, y + h / 2] for x, y, w, h in (a, b))
    width, height = (max(p[i + 2], q[i + 2]) - min(p[i], q[i]) for i in (0, 1))
    if kind == "giou":
        return iou(p, q) - 1 + (area(*p) + area(*q) - shared(p, q)) / (width * height)
    result = iou(p, q) - ((a[0] - b[0]) ** 2 + (a[1] - b[1]) ** 2) / (width**2 + height**2)
    v = 4 / math.pi**2 * ((a[2] / a[3]).atan() - (b[2] / b[3]).atan()) ** 2
    return result - v * (v / (1 - iou(p, q) + v)).detach() * (kind == "ciou")


@pytest.mark.parametrize("kind", ["giou", "diou", "ciou"])
def test_penalised_iou(kind):
    def definition(a, b):
        pairs = torch.stack([penalised(kind, *pair) for pair in zip(a.T, b.T, strict=True)])
        return pairs[:, None] if kind == "giou" else pairs[None]

    operator = getattr(torch_npu, f"npu_{kind}")
    inputs = torch.rand(2, 4, 9) + 0.1
    check_with_gradients(lambda a, b: operator(a, b, True, False), definition, *inputs, atol=2e-5)


def test_crossed_corners():
    found, truth = boxes(3), boxes(2)
    a, b = (torch.cat([(x[:, :2] + x[:, 2:]) / 2, x[:, 2:] - x[:, :2]], 1) for x in (found, truth))
    expected = exactly([[penalised("ciou", p, q) for p in a.double()] for q in b.double()])
    assert_rounds(call(torch_npu.npu_ciou, found.T, truth.T), expected)


def paired_columns():
    return samples.call(trained(single(4, 3)), single(4, 3), True, False)


SAMPLES = {
    "npu.npu_iou": lambda: samples.call(rows(3), rows(2)),
    "npu.npu_ptiou": lambda: samples.call(rows(3), rows(2), 1),
    "npu.npu_giou": paired_columns,
    "npu.npu_diou": paired_columns,
    "npu.npu_ciou": paired_columns,
}


@refusals(
    ("name", "changes", "message"),
    [
        ("iou", lambda: {"bboxes": ones(2, 5)}, "bboxes must have shape [2, 4]"),
        ("giou", lambda: {"trans": False}, "only trans=True"),
        ("diou", lambda: {"gtboxes": ones(4, 2)}, "gtboxes must have shape [4, 3]"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
