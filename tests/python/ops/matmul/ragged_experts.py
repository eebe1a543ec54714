"""Groups of rows of ragged sizes, some empty, for the tests of grouped matmuls."""

import itertools

import torch
import torch_npu
from low_precision import moved
from samples import NZ, int32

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


def run(name, *arguments, **options):
    named = {key: moved(value, "npu") for key, value in options.items()}
    return getattr(torch_npu, name)(*moved(arguments, "npu"), **named)


def nz(weight):
    return torch_npu.npu_format_cast(weight.npu(), NZ)


def ends():
    """The group list of the samples."""
    return int32(2, 5).long()
