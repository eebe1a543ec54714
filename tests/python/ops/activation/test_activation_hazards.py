"""What the chip's gated activations ignore."""

import pytest
import torch_npu
from samples import half, single

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


def test_swiglu_quant_ignores_dynamic_offsets():
    with pytest.raises(HazardError, match="ignores offsets"):
        torch_npu.npu_swiglu_quant(half(2, 8), offsets=single(4), quant_mode=1)


def test_dequant_swiglu_quant_ignores_dynamic_offsets():
    with pytest.raises(HazardError, match="ignores quant_offset"):
        torch_npu.npu_dequant_swiglu_quant(half(2, 8), quant_offset=single(4), quant_mode=1)


@pytest.mark.parametrize("name", ["clamp_limit", "glu_alpha", "glu_bias"])
def test_plain_swiglu_ignores_the_clipping(name):
    torch_npu.npu_dequant_swiglu_quant(half(2, 8), swiglu_mode=1, **{name: 2.0})
    with pytest.raises(HazardError, match="when swiglu_mode is 0"):
        torch_npu.npu_dequant_swiglu_quant(half(2, 8), **{name: 2.0})


def test_activate_dim_needs_the_950():
    with pytest.raises(HazardError, match="before the Ascend"):
        torch_npu.npu_dequant_swiglu_quant(half(2, 8), activate_dim=0)
