import pytest
import samples
import torch
from low_precision import (
    E4M3,
    E5M2,
    FP16,
    HIF8,
    INT8,
    INT32,
    LARGEST,
    NEEDS_950,
    assert_same,
    block_magnitudes,
    call,
    decoded,
    ones,
    per_element,
    rounded,
    wide_ranging,
)
from refusals import OfValues, assert_refuses, refusals
from torch_npu import npu_dynamic_block_quant, npu_grouped_dynamic_block_quant


def reference(x, dtype, block, least=0.0, most=torch.inf):
    scale = (block_magnitudes(x.float(), block) / LARGEST[dtype]).clamp(least, most)
    return rounded(x / per_element(scale.masked_fill(scale == 0, 1), x.shape, block), dtype), scale


def options(dtype, block):
    mode = "round" if dtype == HIF8 else "rint"
    return {
        "dst_type": dtype,
        "round_mode": mode,
        "row_block_size": block[0],
        "col_block_size": block[1],
    }


def check(result, dtype, expected):
    assert_same(decoded(result[0], dtype), expected[0])
    assert_same(result[1], expected[1])


def test_the_defaults_run_on_any_chip(tier):
    x = wide_ranging(6, 4300)
    x[0], x[1, 130], x[2, 4299], x[3] = 0, torch.nan, torch.inf, x[3] * 1e-39
    check(call(npu_dynamic_block_quant, x), INT8, reference(x, INT8, (1, 128)))
    bounded = reference(x, INT8, (1, 128), least=0.25)
    check(call(npu_dynamic_block_quant, x, min_scale=0.25), INT8, bounded)
    assert call(npu_dynamic_block_quant, x[:0])[1].shape == (0, 34)


@pytest.mark.parametrize("dtype", [INT8, E4M3, E5M2, HIF8])
@pytest.mark.parametrize("block", [(1, 64), (128, 128), (256, 192)])
def test_ragged_blocks(tier, ascend950, dtype, block):
    x = wide_ranging(2, 131, 515, dtype=FP16)
    result = call(npu_dynamic_block_quant, x, **options(dtype, block))
    check(result, dtype, reference(x, dtype, block))


@pytest.mark.parametrize(("block", "min_scale"), [((1, 128), 0.0), ((128, 64), 4.0)])
def test_blocks_start_anew_in_each_group(ascend950, block, min_scale):
    x, ends = wide_ranging(2, 300, 130), [3, 3, 140, 300]
    index = torch.tensor(ends, dtype=INT32)
    y, scale = call(
        npu_grouped_dynamic_block_quant, x, index, min_scale=min_scale, **options(E4M3, block)
    )
    expected = torch.zeros(2, 300 // block[0] + 4, -(-130 // block[1]))
    most = 1 / min_scale if min_scale else torch.inf
    for group, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > first:
            values, scales = reference(x[:, first:end], E4M3, block, most=most)
            assert_same(decoded(y[:, first:end], E4M3), values)
            expected[:, first // block[0] + group :][:, : scales.size(1)] = scales
    assert_same(scale, expected)


@refusals(("changes", "message"), [
    (lambda: {"x": ones(8, dtype=FP16)}, "x must be 2 or 3 dimensional"),
    (lambda: {"x": ones(4, 8)}, "x must be float16 or bfloat16, but got float32"),
    (lambda: {"min_scale": -1.0}, "min_scale must be at least 0"),
    (lambda: {"round_mode": "round"}, "round_mode must be 'rint' for int8"),
    (lambda: {"row_block_size": 0}, "row_block_size must be one of 1, 128, 256, 512, but got 0"),
    (lambda: {"col_block_size": 32}, "col_block_size must be one of 64, 128, 192, 256, but got 32"),
    (lambda: {"row_block_size": 128}, "a block other than 1 x 128 " + NEEDS_950),
    (lambda: {"dst_type": E4M3}, "float8_e4m3fn " + NEEDS_950),
])  # fmt: skip
def test_bad_input(changes, message):
    assert_refuses("npu_dynamic_block_quant", {"x": ones(4, 8, dtype=FP16)} | changes(), message)


@refusals(("changes", "message"), [
    (lambda: {"dst_type": HIF8, "round_mode": "hybrid"}, "'hybrid' is not implemented"),
    (lambda: {"dst_type": INT8}, "or hifloat8, but got int8"),
    (lambda: {"group_list_type": 1}, "group_list_type must be one of 0, but got 1"),
    (lambda: {"group_list": ones(1, dtype=torch.int64)}, "group_list must be int32"),
    (lambda: {"x": ones(2, 8, dtype=FP16)}, OfValues("must cover all 2 rows, but covers 1")),
])  # fmt: skip
def test_bad_groups(ascend950, changes, message):
    good = {"x": ones(1, 8, dtype=FP16), "group_list": ones(1, dtype=INT32)}
    assert_refuses("npu_grouped_dynamic_block_quant", good | changes(), message)


SAMPLES = {
    "npu.npu_dynamic_block_quant": lambda: samples.call(samples.half(3, 200)),
    "npu.npu_grouped_dynamic_block_quant": samples.on_950(
        lambda: samples.call(samples.half(5, 200), samples.int32(2, 5))
    ),
}
