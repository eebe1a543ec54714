import samples
import torch
import torch_npu
from low_precision import (
    E2M1,
    FP32,
    INT8,
    INT32,
    NEEDS_950,
    NZ,
    UINT8,
    VALUES,
    call,
    ones,
    pack_int4,
    pack_nibbles,
)
from refusals import assert_refuses, refusals
from torch_npu import npu_convert_weight_to_int4pack


def test_int4_packing_masks_each_value():
    weight = torch.randint(-99, 99, (300, 136), dtype=INT32)
    assert torch.equal(call(npu_convert_weight_to_int4pack, weight), pack_int4(weight))
    packed = npu_convert_weight_to_int4pack(torch_npu.npu_format_cast(weight.npu(), NZ))
    assert torch_npu.get_npu_format(packed) == NZ and torch.equal(packed.cpu(), pack_int4(weight))


def test_the_width_must_be_a_multiple_of_8():
    """vllm-ascend 3192."""
    packed = npu_convert_weight_to_int4pack(ones(32, 16, dtype=INT32))
    assert (packed.shape, packed.dtype) == ((32, 2), INT32)
    message = "last dim should be the multiple of 8, but it is 12"
    assert_refuses("npu_convert_weight_to_int4pack", {"weight": ones(32, 12, dtype=INT32)}, message)


def test_float32_packs_as_e2m1(ascend950):
    codes = torch.randint(16, (2, 3, 16))
    weight = VALUES[E2M1][codes].float()
    weight[0, 0, :3], codes[0, 0, :3] = torch.tensor([1.4, 0.75, 8]), torch.tensor([2, 0, 0])
    packed = call(npu_convert_weight_to_int4pack, weight)
    assert packed.dtype == FP32 and torch.equal(packed.view(UINT8), pack_nibbles(codes))


@refusals(("changes", "message"), [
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
    "npu.npu_convert_weight_to_int4pack": lambda: samples.call(samples.int8(4, 16).int()),
}
