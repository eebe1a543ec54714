import itertools
import math

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients
from low_precision import INT32, call, ones
from samples import int32, single, trained
from torch.testing import assert_close


def boxes(*shape):
    """Corners that float16 holds exactly."""
    low = torch.randint(0, 64, (*shape, 2)) / 4
    return torch.cat([low, low + torch.randint(4, 64, (*shape, 2)) / 4], -1)


def area(x0, y0, x1, y1, margin=0):
    return max(x1 - x0 + margin, 0) * max(y1 - y0 + margin, 0)


def shared(a, b, margin=0):
    return area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]), margin)


def iou(a, b):
    return shared(a, b) / (area(*a) + area(*b) - shared(a, b))


def exactly(values):
    return torch.tensor(values, dtype=torch.float64)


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


def test_rotated_overlaps_against_a_count_of_points():
    rows = torch.rand(2, 7, 5) * torch.tensor([2, 2, 3, 3, 720]) + torch.tensor(
        [-1, -1, 1, 1, -360]
    )
    rows[0, 3] = rows[0, 0]
    x, y = torch.cartesian_prod(*[torch.arange(-4, 4, 0.02)] * 2).T
    cx, cy, width, height, degrees = rows[..., None].unbind(2)
    turned = torch.complex(x - cx, y - cy) * torch.exp(-1j * degrees.deg2rad())
    inside = ((turned.real.abs() < width / 2) & (turned.imag.abs() < height / 2)).float()
    both = inside[:, :3] @ inside[:, 3:].mT * 0.02**2
    pair = rows[:, :3], rows[:, 3:]
    assert_close(call(torch_npu.npu_rotated_overlaps, *pair), both, rtol=0, atol=0.03)
    areas = width * height
    expected = both / (areas[:, :3] + areas[:, 3:].mT - both)
    assert_close(call(torch_npu.npu_rotated_iou, *pair), expected, rtol=0, atol=0.01)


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


def bilinear(image, y, x):
    height, width = image.shape[1:]
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    down = (1 - (torch.arange(height) - exactly(y).clamp(0, height - 1)).abs()).relu()
    across = (1 - (torch.arange(width) - exactly(x).clamp(0, width - 1)).abs()).relu()
    return (image * down[:, None] * across).sum((1, 2))


@pytest.mark.parametrize(("mode", "count"), [(0, 2), (1, 0), (3, 0), (3, 1)])
def test_roi_align(mode, count):
    images = torch.randn(2, 3, 5, 7)
    rois = torch.tensor([[1, 1.3, 0.7, 11.2, 8.1], [0, -5, -3, 20, 13], [1, 4, 4, 4.5, 4.25]])
    exact = trained(images.double())
    expected = torch.zeros(3, 3, 2, 3, dtype=torch.float64)
    for r, (image, x0, y0, x1, y1) in enumerate(rois.tolist()):
        places = []
        for start, end, bins in [(y0, y1, 2), (x0, x1, 3)]:
            length = max((end + (mode == 1) - start) / 2, 0 if mode == 3 else 1)
            n = count or math.ceil(length / bins)
            start = start / 2 - (mode == 3) / 2
            steps = range(bins * n)
            places.append([(i // n, start + (i + 0.5) * length / bins / n, n) for i in steps])
        for (row, y, rows), (column, x, columns) in itertools.product(*places):
            expected[r, :, row, column] += bilinear(exact[int(image)], y, x) / rows / columns
    assert_rounds(call(torch_npu.npu_roi_align, images, rois, 0.5, 2, 3, count, mode), expected)
    dy = torch.randn(expected.shape)
    expected.backward(dy.double())
    dx = call(torch_npu.npu_roi_alignbk, dy, rois, images.shape, 3, 2, 0.5, count, mode)
    assert_rounds(dx, exact.grad)


def test_refusals():
    images, rois = ones(1, 1, 4, 4), ones(1, 5)
    for name, arguments, message in [
        ("iou", (ones(2, 5), ones(2, 4)), r"bboxes must have shape \[2, 4\]"),
        ("giou", (ones(4, 2), ones(4, 2)), "only trans=True"),
        ("diou", (ones(4, 2), ones(4, 3)), r"gtboxes must have shape \[4, 2\]"),
        ("rotated_iou", (ones(1, 2, 5), ones(2, 2, 5)), "query_boxes must have shape"),
        ("anchor_response_flags", (9 * ones(1, 4), [2, 2], [4, 4], 1), "from 0 to 1, but got 2"),
        ("nms_with_mask", (ones(2, 4), 0.5), "input must have shape"),
        ("roi_align", (images, rois, 1, 2, 2, 0, 0), "an image from 0 to 0, but got 1"),
        ("roi_align", (images, rois * 0, math.nan, 2, 2, 0, 0), "must span at most"),
        ("roi_align", (images, rois, 1, 2, 2, 0, 2), "roi_end_mode 2 is not implemented"),
    ]:
        with pytest.raises(RuntimeError, match=f"npu_{name}: .*{message}"):
            getattr(torch_npu, f"npu_{name}")(*arguments)


def rows(count):
    return boxes(count).npu()


def paired_columns():
    return samples.call(trained(single(4, 3)), single(4, 3), True, False)


SAMPLES = {
    "npu.npu_iou": lambda: samples.call(rows(3), rows(2)),
    "npu.npu_ptiou": lambda: samples.call(rows(3), rows(2), 1),
    "npu.npu_giou": paired_columns,
    "npu.npu_diou": paired_columns,
    "npu.npu_ciou": paired_columns,
    "npu.npu_rotated_iou": lambda: samples.call(single(2, 3, 5), single(2, 2, 5)),
    "npu.npu_rotated_overlaps": lambda: samples.call(single(2, 3, 5), single(2, 2, 5)),
    "npu.npu_bounding_box_encode": lambda: samples.call(rows(3), rows(3), *[1] * 8),
    "npu.npu_bounding_box_decode": lambda: samples.call(rows(3), rows(3), *[1] * 8, [9, 9], 0.1),
    "npu.npu_yolo_boxes_encode": lambda: samples.call(rows(2), rows(2), int32(2, 4)),
    "npu.npu_anchor_response_flags": lambda: samples.call(rows(3), [4, 4], [8, 8], 2),
    "npu.npu_nms_v4": lambda: samples.call(rows(3), single(3), 2, *single(2) / 4),
    "npu.npu_nms_with_mask": lambda: samples.call(single(3, 5), 0.5),
    "npu.npu_batch_nms": lambda: samples.call(single(2, 3, 1, 4), single(2, 3, 2), 0.5, 0.5, 2, 3),
    "npu.npu_roi_align": lambda: samples.call(single(2, 2, 3, 3), single(2, 5), 1, 2, 2, 0, 3),
    "npu.npu_roi_alignbk": lambda: samples.call(
        single(2, 2, 2, 2), single(2, 5), [2, 2, 3, 3], 2, 2, 1, 2
    ),
}
