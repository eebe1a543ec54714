import math

import pytest
import torch
import torch_npu
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, int32, single, with_variants
from serving_reference import (
    assert_near,
    attend,
    hiding,
    normal,
    npu,
)


def test_attention_update_joins_parts():
    q, (k, v) = normal(3, 2, 16), normal(2, 9, 2, 16)
    parts = [attend(q, k[keys], v[keys], 0.3) for keys in (slice(4), slice(4, 9))]
    parts.append((torch.full((3, 2, 16), math.nan), torch.full((3, 2), -math.inf)))
    outs, lses = ([part[i].flatten(0, 1).float().npu() for part in parts] for i in (0, 1))
    for result, exact in zip(
        torch_npu.npu_attention_update(lses, outs, 1), attend(q, k, v, 0.3), strict=True
    ):
        assert_near(result, exact.flatten(0, 1))
    assert torch_npu.npu_attention_update(lses, outs, 0)[1] is None


@pytest.mark.parametrize(("layout", "softmax_layout"), [("SBH", ""), ("TND", ""), ("TND", "TND")])
def test_ring_attention_update_joins_two_passes(layout, softmax_layout):
    q, k, v = torch.randn(3, 8, 3, 16)

    def run(keys):
        if layout == "SBH":
            operands = (x.view(2, -1, 48).transpose(0, 1) for x in (q, k[keys], v[keys]))
            return torch_npu.npu_fusion_attention(*npu(list(operands)), 3, layout, scale=0.3)[:3]
        lengths = {
            "actual_seq_qlen": [4, 8],
            "actual_seq_kvlen": [2, 4],
            "softmax_layout": softmax_layout,
        }
        return torch_npu.npu_fusion_attention(
            *npu((q, k[keys], v[keys])), 3, layout, scale=0.3, **lengths
        )[:3]

    options = {
        "actual_seq_qlen": int32(0, 4, 8).long(),
        "input_layout": layout,
        "input_softmax_layout": softmax_layout,
    }
    out, most, total = torch_npu.npu_ring_attention_update(
        *run([0, 1, 4, 5]), *run([2, 3, 6, 7]), **options
    )
    exact, lse = attend(q, k, v, 0.3, hiding(torch.block_diag(*torch.ones(2, 4, 4)) == 0))
    assert_near(out.transpose(0, 1).reshape(8, 3, 16) if layout == "SBH" else out, exact)
    lse = lse if softmax_layout else lse.view(2, 4, 3).mT
    assert_near((most + total.log())[..., 7].flatten(), lse.flatten())


def ring(statistics=(2, 2, 3, 8)):
    return call(
        *(x for _ in range(2) for x in (half(3, 2, 8), single(*statistics), single(*statistics)))
    )


def packed_ring():
    arguments = arguments_of("npu_ring_attention_update", lambda: ring(statistics=(3, 2, 8)))
    return arguments | {"input_layout": "TND", "actual_seq_qlen": int32(0, 3).long()}


SAMPLES = {
    "npu.npu_attention_update": lambda: call([single(3), single(3)], [half(3, 8), half(3, 8)], 1),
    "npu.npu_ring_attention_update": with_variants(ring, packed_ring),
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_attention_update", {"lse": [torch.ones(3)]}, "but got 1 and 2"),
    ("npu.npu_ring_attention_update", {"cur_softmax_sum": torch.ones(3)}, "shape [2, 2, 3, 8]"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
