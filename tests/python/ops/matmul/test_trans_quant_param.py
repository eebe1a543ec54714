import pytest
import samples
import torch
from low_precision import (
    FP16,
    FP32,
    INT32,
    call,
    ones,
)
from refusals import assert_refuses, refusals
from torch_npu import npu_trans_quant_param


def from_bits(*words):
    return torch.tensor(words).to(INT32).view(FP32)


def test_scales_keep_19_bits():
    scale = from_bits(0x3F801000, 0x3F803000, 0x3F801001, 0xBFFFFFFF, 0x7FFFFFFF)
    for mode, words in enumerate([
        [0x3F800000, 0x3F802000, 0x3F800000, 0xBFFFE000, 0x7FFFE000],
        [0x3F800000, 0x3F804000, 0x3F802000, 0xC0000000, 0x7FFFE000],
    ]):  # fmt: skip
        out = call(npu_trans_quant_param, scale, None, mode)
        assert out.tolist() == [1 << 46 | word for word in words]


def test_offsets_take_9_bits():
    offset = torch.tensor([0.5, 1.5, -1.2, 300, -torch.inf, torch.nan])
    out = call(npu_trans_quant_param, torch.ones(1), offset)
    assert out.tolist() == [
        1 << 46 | field << 37 | 0x3F800000 for field in (0, 2, 511, 255, 256, 0)
    ]


@pytest.mark.parametrize(("scale", "offset"), [((3, 4), None), ((1, 4), (1, 4)), ((4,), (1,))])
def test_the_shape_is_the_scales(scale, offset):
    assert (
        call(npu_trans_quant_param, torch.ones(scale), offset and torch.ones(offset)).shape == scale
    )


@refusals(("changes", "message"), [
    (lambda: {"round_mode": 2}, "round_mode must be one of 0, 1"),
    (lambda: {"scale": ones(4, dtype=FP16)}, "scale must be float32, but got float16"),
    (lambda: {"scale": ones(0)}, "scale must not be empty"),
    (lambda: {"offset": ones(3)}, "offset must have shape [4] or [1], but got [3]"),
    (lambda: {"scale": ones(2, 4), "offset": ones(2, 4)},
     "must have shape [1, 4] or [4], but got [2, 4]"),
])  # fmt: skip
def test_bad_scales(changes, message):
    assert_refuses("npu_trans_quant_param", {"scale": ones(4)} | changes(), message)


SAMPLES = {
    "npu.npu_trans_quant_param": lambda: samples.call(samples.single(8), samples.single(8)),
}
