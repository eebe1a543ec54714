"""What ATB's operators ignore, refuse or leave unwritten."""

import pytest
import torch
from hazard_checks import with_gaps
from samples import half

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("atb.npu_ring_mla", {"pre_out": lambda a: a["q_nope"]}, "ignores pre_out"),
        ("atb.npu_ring_mla.out", {"output": with_gaps("output")}, "writes a copy"),
    ],
)
def test_changed_samples(run_sample, name, changes, message):
    run_sample(name)
    with pytest.raises(HazardError, match=message):
        run_sample(name, **changes)


def test_an_output_may_replace_an_input_but_not_straddle_it(run_sample):
    run_sample("atb._npu_flash_attention_unpad", out=lambda a: a["query"])
    both = half(6, 2, 16)
    with pytest.raises(HazardError, match="out is written and overlaps query"):
        run_sample("atb._npu_flash_attention_unpad", query=both[:5], out=both[1:])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("atb._npu_paged_attention", "out"),
        ("atb._npu_paged_attention_quant", "out"),
        ("atb._npu_flash_attention", "out"),
        ("atb._npu_rotary_embedding", "key"),
        ("atb._npu_matmul_add_fp32", "C"),
        ("atb._npu_quantize_per_tensor", "y"),
        ("atb._npu_group_topk", "self"),
    ],
)
def test_atb_refuses_an_output_with_gaps(run_sample, name, output):
    with pytest.raises(RuntimeError, match=f"{output} must be contiguous"):
        run_sample(name, **{output: with_gaps(output)})


def test_all_of_an_atb_triangle_is_checked(run_sample):
    mask = torch.ones(8, 8).triu(1).half().npu() * -10000  # With zeros of either sign.
    run_sample("atb.npu_ring_mla", mask=mask)
    mask[5, 2] = 1
    with pytest.raises(RuntimeError, match="another pattern"):
        run_sample("atb.npu_ring_mla", mask=mask)


def test_rows_of_no_sequence_are_nan(run_sample):
    _, given = run_sample(
        "atb._npu_flash_attention_unpad", seq_len=torch.tensor([2, 1], dtype=torch.int32)
    )
    assert given["out"].isnan().flatten(1).all(1).tolist() == [False] * 3 + [True] * 2
