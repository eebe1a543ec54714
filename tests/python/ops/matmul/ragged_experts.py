"""Groups of rows of ragged sizes, some empty, for the tests of grouped matmuls."""

import itertools

import torch

SIZES = [0, 3, 1, 0, 70, 17, 5, 0]
ENDS = list(itertools.accumulate(SIZES))
EXPERTS, M = len(SIZES), ENDS[-1]
EXPERT_OF_ROW = torch.arange(EXPERTS).repeat_interleave(torch.tensor(SIZES))


def product(x, weight):
    return torch.cat([a.double() @ b.double() for a, b in zip(x.split(SIZES), weight, strict=True)])


def floats(*shape, dtype=torch.float32):
    return (torch.randn(shape) / 4).to(dtype)


def powers(*shape):
    return 2.0 ** torch.randint(-9, -5, shape)
