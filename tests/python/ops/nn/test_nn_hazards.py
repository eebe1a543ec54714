"""What upstream's spellings of layers get wrong on a chip."""

import pytest
import torch_npu
from samples import half

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


def convolve(stride):
    return torch_npu.npu_conv2d(half(1, 1, 4, 4), half(1, 1, 2, 2), None, stride, [0, 0], [1, 1], 1)


def test_a_convolution_reads_two_strides():
    convolve([1, 1, 1, 1])
    with pytest.raises(HazardError, match="first 2 values of stride"):
        convolve([1, 1, 2, 2])
