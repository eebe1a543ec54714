"""What MindIE-SD's attention gets wrong on a chip."""

import pytest
import torch
from samples import half

from foothill import HazardError


def test_laser_attention_takes_whole_blocks(checks):
    with pytest.raises(HazardError, match="lengths in multiples of 256"):
        torch.ops.mindiesd.la(*half(3, 1, 2, 100, 128))
