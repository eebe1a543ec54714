"""What the chip's matmuls ignore or get wrong."""

import pytest
import torch
import torch_npu
from samples import half, int8, int32, single

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


def test_int4_weights_out_of_range():
    with pytest.raises(HazardError, match="low four bits"):
        torch_npu.npu_convert_weight_to_int4pack(int8(2, 8).int() + 24)


def test_ffn_ignores_output_dtype_for_floats():
    with pytest.raises(HazardError, match="ignores output_dtype"):
        torch_npu.npu_ffn(half(2, 4), half(4, 8), half(8, 4), "relu", output_dtype=torch.bfloat16)


def multiply(scale):
    options = {"split_item": 2, "group_type": 0, "output_dtype": torch.int32}
    return torch_npu.npu_grouped_matmul(
        [int8(2, 4)], [int8(1, 4, 4)], scale=scale, group_list=int32(2).long(), **options
    )


def multiply_and_finalize(n):
    weight = torch_npu.npu_format_cast(int8(1, 32, n), 29)
    options = {"scale": single(1, n), "row_index": int32(0, 1).long(), "logit": single(2)}
    return torch_npu.npu_grouped_matmul_finalize_routing(
        int8(2, 32), weight, int32(2).long(), pertoken_scale=single(2), **options
    )


def requantize(dtype):
    options = {"quant_scale": single(8).to(dtype), "quant_offset": single(8)}
    return torch_npu.npu_weight_quant_batchmatmul(half(2, 4), int8(4, 8), half(8), **options)


@pytest.mark.parametrize(
    ("function", "sound", "hazardous", "message"),
    [
        (lambda n: multiply([single(1, 4)] * n), 0, 1, "ignores scale"),
        (multiply_and_finalize, 256, 224, "from 256 on"),
        (requantize, torch.float32, torch.int64, "ignores quant_offset"),
    ],
)
def test_a_call_that_a_chip_would_get_wrong_is_a_hazard(function, sound, hazardous, message):
    function(sound)
    with pytest.raises(HazardError, match=message):
        function(hazardous)


def test_the_hidden_write_of_grouped_matmul_add_is_a_hazard(run_sample):
    with pytest.raises(HazardError, match="writes the sum into self"):
        run_sample("npu.npu_grouped_matmul_add")
