import pytest
import samples
import torch
import torch_npu
from low_precision import (
    E2M1,
    FP16,
    FP32,
    INT8,
    INT32,
    NEEDS_950,
    NZ,
    UINT8,
    VALUES,
    assert_refuses,
    call,
    ones,
    pack_int4,
    pack_nibbles,
    refusals,
)
from torch_npu import npu_convert_weight_to_int4pack, npu_trans_quant_param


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


@refusals([
    (lambda: {"round_mode": 2}, "round_mode must be 0 or 1"),
    (lambda: {"scale": ones(4, dtype=FP16)}, "scale must be float32, but got float16"),
    (lambda: {"scale": ones(0)}, "scale must not be empty"),
    (lambda: {"offset": ones(3)}, "offset must have shape [4] or [1], but got [3]"),
    (lambda: {"scale": ones(2, 4), "offset": ones(2, 4)}, "must have shape [1, 4], but got [2, 4]"),
])  # fmt: skip
def test_bad_scales(changes, message):
    assert_refuses("npu_trans_quant_param", {"scale": ones(4)} | changes(), message)


def test_int4_packing_masks_each_value():
    weight = torch.randint(-99, 99, (300, 136), dtype=INT32)
    assert torch.equal(call(npu_convert_weight_to_int4pack, weight), pack_int4(weight))
    packed = npu_convert_weight_to_int4pack(torch_npu.npu_format_cast(weight.npu(), NZ))
    assert torch_npu.get_npu_format(packed) == NZ and torch.equal(packed.cpu(), pack_int4(weight))


def test_the_width_must_be_a_multiple_of_8():
    """vllm-ascend 3192."""
    packed = npu_convert_weight_to_int4pack(ones(32, 16, dtype=INT32))
    assert (packed.shape, packed.dtype) == ((32, 2), INT32)
    with pytest.raises(RuntimeError, match="last dim should be the multiple of 8, but it is 12"):
        npu_convert_weight_to_int4pack(ones(32, 12, dtype=INT32))


def test_float32_packs_as_e2m1(ascend950):
    codes = torch.randint(16, (2, 3, 16))
    weight = VALUES[E2M1][codes].float()
    weight[0, 0, :3], codes[0, 0, :3] = torch.tensor([1.4, 0.75, 8]), torch.tensor([2, 0, 0])
    packed = call(npu_convert_weight_to_int4pack, weight)
    assert packed.dtype == FP32 and torch.equal(packed.view(UINT8), pack_nibbles(codes))


@refusals([
    (lambda: ones(8, 8, dtype=INT32).T, "weight should be contiguous"),
    (lambda: ones(8, dtype=INT32), "weight shape only support dim num 2/3, but it is 1"),
    (lambda: ones(8, 8, dtype=INT8), "weight dtype only support int32 and float32"),
    (lambda: ones(0, 8, dtype=INT32), "weight dim should be greater than 0"),
    (lambda: ones(8, 8), "a float32 weight " + NEEDS_950),
    (lambda: ones(2, 8, 8, dtype=INT32), "a weight of 3 dimensions " + NEEDS_950),
])  # fmt: skip
def test_bad_weights(changes, message):
    assert_refuses("npu_convert_weight_to_int4pack", {"weight": changes()}, message)


SAMPLES = {
    "npu.npu_trans_quant_param": lambda: samples.call(samples.single(8), samples.single(8)),
    "npu.npu_convert_weight_to_int4pack": lambda: samples.call(samples.int8(4, 16).int()),
}
