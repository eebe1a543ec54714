import samples
import torch
import torch_npu
from low_precision import call, ones
from refusals import assert_refuses, refusals
from samples import arguments_of, single
from torch.testing import assert_close


def test_rotated_overlaps_against_a_count_of_points():
    rows = torch.rand(2, 7, 5) * torch.tensor([2, 2, 3, 3, 720]) + torch.tensor(
        [-1, -1, 1, 1, -360]
    )
    rows[0, 3] = rows[0, 0]
    x, y = torch.cartesian_prod(*[torch.arange(-4, 4, 0.02)] * 2).T
    cx, cy, width, height, degrees = rows[..., None].unbind(2)
    upright = torch.complex(x - cx, y - cy) * torch.exp(-1j * degrees.deg2rad())
    inside = ((upright.real.abs() < width / 2) & (upright.imag.abs() < height / 2)).float()
    both = inside[:, :3] @ inside[:, 3:].mT * 0.02**2
    pair = rows[:, :3], rows[:, 3:]
    assert_close(call(torch_npu.npu_rotated_overlaps, *pair), both, rtol=0, atol=0.03)
    areas = width * height
    expected = both / (areas[:, :3] + areas[:, 3:].mT - both)
    assert_close(call(torch_npu.npu_rotated_iou, *pair), expected, rtol=0, atol=0.01)


SAMPLES = {
    "npu.npu_rotated_iou": lambda: samples.call(single(2, 3, 5), single(2, 2, 5)),
    "npu.npu_rotated_overlaps": lambda: samples.call(single(2, 3, 5), single(2, 2, 5)),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("iou", lambda: {"query_boxes": ones(1, 2, 5)}, "query_boxes must have shape"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_rotated_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
