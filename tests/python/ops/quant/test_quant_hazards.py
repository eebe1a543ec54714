"""What the chip's quantisers ignore."""

import pytest
import torch
import torch_npu
from samples import half

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


def test_quantize_ignores_axis_without_div_mode():
    with pytest.raises(HazardError, match="ignores axis"):
        torch_npu.npu_quantize(half(4, 4), half(4), None, torch.qint8, 0, False)
