"""Boxes and their overlaps, in plain Python."""

import torch


def boxes(*shape):
    """Corners that float16 holds exactly."""
    low = torch.randint(0, 64, (*shape, 2)) / 4
    return torch.cat([low, low + torch.randint(4, 64, (*shape, 2)) / 4], -1)


def rows(count):
    return boxes(count).npu()


def area(x0, y0, x1, y1, margin=0):
    return max(x1 - x0 + margin, 0) * max(y1 - y0 + margin, 0)


def shared(a, b, margin=0):
    return area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]), margin)


def iou(a, b):
    return shared(a, b) / (area(*a) + area(*b) - shared(a, b))


def exactly(values):
    return torch.tensor(values, dtype=torch.float64)
