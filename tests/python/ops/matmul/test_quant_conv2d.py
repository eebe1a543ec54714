import itertools

import samples
import torch
import torch_npu
from exact_operands import whole
from float64_checks import assert_rounds
from low_precision import (
    FP16,
    INT8,
    INT32,
    call,
    words_of,
)
from refusals import assert_refuses, refusals
from samples import arguments_of, int8, single


def test_quant_conv2d(tier):
    x, weight = whole(2, 4, 7, 9, dtype=INT8, most=127), whole(6, 2, 3, 2, dtype=INT8, most=127)
    bias, scale = whole(6, dtype=INT32, most=999), 2 ** whole(6) / 64
    options = {"strides": [2, 1], "pads": [1, 0], "dilations": [1, 3], "groups": 2, "bias": bias}
    y = call(torch_npu.npu_quant_conv2d, x, weight, words_of(scale), output_dtype=FP16, **options)
    padded, exact = torch.nn.functional.pad(x.double(), (0, 0, 1, 1)), torch.zeros(2, 6, 4, 6)
    for c, i, j in itertools.product(range(6), range(4), range(6)):
        window = padded[:, c // 3 * 2 :, 2 * i :, j::3][:, :2, :3, :2]
        exact[:, c, i, j] = ((window * weight[c]).sum((1, 2, 3)) + bias[c]) * scale[c]
    assert_rounds(y, exact.double())


@refusals(("changes", "message"), [
    (lambda: {"weight": int8(3, 2, 5, 2)}, "weight must fit"),
    (lambda: {"groups": 2}, "do not make 2 groups"),
    (lambda: {"strides": [0, 1]}, "strides must be from 1 to 255"),
])  # fmt: skip
def test_bad_input(changes, message):
    name = "npu.npu_quant_conv2d"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


SAMPLES = {
    "npu.npu_quant_conv2d": lambda: samples.call(
        int8(2, 2, 4, 5), int8(3, 2, 2, 2), words_of(single(3)), output_dtype=5
    ),
}
