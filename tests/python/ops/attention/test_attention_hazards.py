"""Arguments that give the right result here, and have failed on a chip."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from attention_reference import FP16, attend, check, operands

from foothill import HazardError, HazardWarning

pytestmark = pytest.mark.usefixtures("checks")

V1 = torch_npu.npu_fused_infer_attention_score
V2 = torch_npu.npu_fused_infer_attention_score_v2


def infer(operator, q, k, v, **options):
    heads = {"num_heads" if operator is V1 else "num_query_heads": q.size(1)}
    return operator(q, k, v, input_layout="BNSD", **heads, **options)[0]


@pytest.mark.parametrize("operator", [V1, V2])
def test_one_query_with_a_mask_past_key_512(operator, checks):
    """vllm-ascend 15503."""
    q, k, v = operands(1, 2, 2, 1, 4096, 16, dtype=FP16)
    hidden = (torch.arange(4096) >= 600).reshape(1, 1, 1, -1)
    checks("warn")
    with pytest.warns(HazardWarning, match="ignore atten_mask past key 512"):
        out = infer(operator, q.npu(), k.npu(), v.npu(), atten_mask=hidden.npu())
    check(out, attend(q, k, v, 1.0, hidden))


def test_only_a_key_that_is_hidden_past_512_is_a_hazard():
    q, k, v = (t.npu() for t in operands(2, 2, 2, 1, 700, 16, dtype=FP16))
    hidden = torch.zeros(2, 2, 1, 700, dtype=torch.bool).npu()
    hidden[..., 100:512] = True
    infer(V1, q, k, v, atten_mask=hidden)
    hidden[1, 1, 0, 512] = True
    infer(V1, q, k, v, atten_mask=hidden, actual_seq_lengths_kv=[700, 512])
    infer(V1, q.repeat(1, 1, 2, 1), k, v, atten_mask=hidden[:, 1:].repeat(1, 1, 2, 1))
    with pytest.raises(HazardError, match="past key 512"):
        infer(V1, q, k, v, atten_mask=hidden, actual_seq_lengths_kv=[700, 513])


@pytest.mark.parametrize("operator", [V1, V2])
@pytest.mark.parametrize("name", ["key", "value"])
def test_a_slice_of_a_wider_cache(operator, name, checks):
    """sglang 34936."""
    q, k, v = operands(1, 2, 2, 3, 5, 128, dtype=FP16)
    given = {"key": k.npu(), "value": v.npu()}
    infer(operator, F.pad(q, (0, 64)).npu()[..., :128], *given.values())
    given[name] = F.pad(given[name], (0, 64))[..., :128]
    checks("warn")
    with pytest.warns(HazardWarning, match=f"{name} is not contiguous"):
        out = infer(operator, q.npu(), *given.values())
    check(out, attend(q, k, v, 1.0))


@pytest.mark.parametrize("shape", [(2, 1, 1, 4), (1, 3, 4, 4), (3, 4, 4), (1, 4), (4, 1)])
def test_sdpa_with_a_mask_that_the_kernel_cannot_broadcast(shape, checks):
    """diffusers 13490."""
    q, k, v = operands(2, 3, 3, 4, 4, 16)
    shown = torch.ones(shape, dtype=torch.bool)
    shown[..., 3:] = False
    inputs = [t.npu() for t in (q, k, v)]
    F.scaled_dot_product_attention(*inputs, shown.to(q.dtype).npu())
    checks("warn")
    with pytest.warns(HazardWarning, match="cannot broadcast a boolean attn_mask") as warned:
        out = F.scaled_dot_product_attention(*inputs, shown.npu())
    assert warned[0].filename == __file__
    check(out, attend(q, k, v, 0.25, ~shown))


@pytest.mark.parametrize("shape", [(4, 4), (1, 1, 4, 4), (2, 1, 4, 4), (2, 3, 4, 4)])
def test_the_masks_that_the_kernel_takes(shape):
    q, k, v = operands(2, 3, 3, 4, 4, 16)
    shown = torch.ones(shape, dtype=torch.bool).tril()
    inputs, expected = [t.npu() for t in (q, k, v)], attend(q, k, v, 0.25, ~shown)
    check(F.scaled_dot_product_attention(*inputs, shown.npu()), expected)
    fused = torch_npu.npu_fusion_attention(*inputs, 3, "BNSD", atten_mask=~shown.npu(), scale=0.25)
    check(fused[0], expected)
