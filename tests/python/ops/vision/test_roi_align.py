import itertools
import math

import pytest
import samples
import torch
import torch_npu
from box_reference import exactly
from float64_checks import assert_rounds
from low_precision import call, ones
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, single, trained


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


SAMPLES = {
    "npu.npu_roi_align": lambda: samples.call(single(2, 2, 3, 3), single(2, 5), 1, 2, 2, 0, 3),
    "npu.npu_roi_alignbk": lambda: samples.call(
        single(2, 2, 2, 2), single(2, 5), [2, 2, 3, 3], 2, 2, 1, 2
    ),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("align", lambda: {"rois": 2 * ones(1, 5)}, OfValues("an image from 0 to 1, but got 2")),
        ("align", lambda: {"spatial_scale": math.nan}, OfValues("must span at most")),
        ("align", lambda: {"roi_end_mode": 2}, "roi_end_mode 2 is not implemented"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_roi_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
