import torch
import torch_npu
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, single, trained
from serving_reference import (
    attend,
    causal,
    check_near_with_gradients,
    normal,
    npu,
)


def test_fusion_attention_v2_with_rope():
    inputs = [normal(5, 2, width) for width in (16, 16, 16, 8, 8)]
    options = {
        "actual_seq_qlen": [5],
        "actual_seq_kvlen": [5],
        "next_tokens": 0,
        "atten_mask": torch.ones(5, 5).triu(1).bool().npu(),
    }

    def forward(q, k, v, q_rope, k_rope):
        return torch_npu.npu_fusion_attention_v2(
            q, k, v, 2, "TND", query_rope=q_rope, key_rope=k_rope, scale=0.2, **options
        )

    def definition(q, k, v, q_rope, k_rope):
        return attend(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), v, 0.2, causal(5, 5))[
            0
        ]

    check_near_with_gradients(lambda *x: forward(*x)[0], definition, *inputs)
    ours, dy = [x.npu().requires_grad_() for x in inputs], half(5, 2, 16)
    out, most, total, *_ = forward(*ours)
    dq, dk, dv, _, *of_ropes, _ = torch_npu.npu_fusion_attention_grad_v2(
        *ours[:3],
        dy,
        2,
        "TND",
        query_rope=ours[3],
        key_rope=ours[4],
        scale_value=0.2,
        attention_in=out,
        softmax_max=most,
        softmax_sum=total,
        **options,
    )
    torch.testing.assert_close(
        (dq, dk, dv, *of_ropes), torch.autograd.grad(out, ours, dy), rtol=0, atol=0
    )


def qkv(*shape):
    return [half(*shape) for _ in range(3)]


def fusion_gradient():
    saved = {
        "attention_in": half(2, 2, 3, 16),
        "softmax_max": single(2, 2, 3, 8),
        "softmax_sum": single(2, 2, 3, 8),
    }
    return call(
        *qkv(2, 2, 3, 16),
        half(2, 2, 3, 16),
        2,
        "BNSD",
        query_rope=half(2, 2, 3, 8),
        key_rope=half(2, 2, 3, 8),
        **saved,
    )


def fusion():
    return call(*map(trained, qkv(2, 2, 3, 16)), 2, "BNSD", keep_prob=0.6)


fusion.hides = "run-time integers"


SAMPLES = {
    "npu.npu_fusion_attention_v2": fusion,
    "npu.npu_fusion_attention_grad_v2": fusion_gradient,
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_fusion_attention_v2", {"pse": torch.ones(2), "pse_type": 2}, "not implemented"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
