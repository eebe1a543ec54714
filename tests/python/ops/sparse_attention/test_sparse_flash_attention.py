import math

import pytest
import torch
import torch_npu
from samples import call, half, int8, int32, single, trained
from serving_reference import (
    FP16,
    assert_near,
    attend,
    causal,
    check_refusal,
    every_half,
    hiding,
    ints,
    normal,
    npu,
    refusal_rows,
    sequence_in,
)


def check_with_gradients(operator, definition, *inputs):
    ours = [x.npu().requires_grad_() for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    y, expected = operator(*ours), definition(*exact)
    assert_near(y, expected)
    dy = torch.randn(y.shape).to(y.dtype)
    y.backward(dy.npu())
    expected.backward(dy.double())
    for x, reference in zip(ours, exact, strict=True):
        assert_near(x.grad, reference.grad, 3)


@every_half
def test_block_sparse_attention_of_packed_sequences(dtype, tier):
    queries, keys = [21, 9], [260, 130]
    mask = torch.randint(2, (2, 4, 3, 3), dtype=torch.int8)
    options = {"actual_seq_lengths": queries, "actual_seq_lengths_kv": keys, "inner_precise": 0}
    options["softmax_lse_flag"] = 1

    def operator(*qkv):
        return torch_npu.npu_block_sparse_attention(
            *qkv, mask.npu(), [8, 128], num_key_value_heads=2, scale_value=0.1, **options
        )[0]

    def definition(q, k, v):
        hidden = mask.eq(0).repeat_interleave(8, 2).repeat_interleave(128, 3)
        parts = zip(q.split(queries), k.split(keys), v.split(keys), hidden, strict=True)
        return torch.cat(
            [attend(q, k, v, 0.1, hiding(h[:, : len(q), : len(k)]))[0] for q, k, v, h in parts]
        )

    check_with_gradients(
        operator, definition, normal(30, 4, 128, dtype=dtype), *normal(2, 390, 2, 128, dtype=dtype)
    )


def test_block_sparse_attention_of_padded_sequences():
    q, (k, v) = normal(2, 2, 9, 64), normal(2, 2, 1, 200, 64)
    mask = torch.tensor([0, 1], dtype=torch.int8).expand(2, 2, 1, 2)
    out, lse = torch_npu.npu_block_sparse_attention(
        *npu((q, k, v, mask)),
        [128, 128],
        q_input_layout="BNSD",
        kv_input_layout="BNSD",
        scale_value=0.1,
        actual_seq_lengths=[9, 5],
        actual_seq_lengths_kv=[100, 150],
        softmax_lse_flag=1,
    )
    exact = attend(
        *(x.transpose(0, 1) for x in (q[1, :, :5], k[1, :, 128:150], v[1, :, 128:150])), 0.1
    )
    assert_near(out[1, :, :5].transpose(0, 1), exact[0])
    assert_near(lse[1, :, :5, 0].T, exact[1], 10)
    assert not out[0].any() and not out[1, :, 5:].any()


def test_nsa_select_attention(tier):
    blocks = ints([[0, 2], [1, -1]], [[2, 1], [0, 2]], [[1, 0], [1, -1]])

    def operator(*qkv):
        lengths = {"actual_seq_qlen": [2, 3], "actual_seq_kvlen": [40, 72]}
        return torch_npu.npu_nsa_select_attention(*qkv, blocks.npu(), 0.2, 4, 16, 2, **lengths)[0]

    def definition(q, k, v):
        owner = torch.cat([torch.arange(40) // 16, torch.arange(32) // 16])
        shown = (blocks[..., None] == owner).any(2).transpose(0, 1).repeat_interleave(2, 0)
        return attend(
            q,
            k,
            v,
            0.2,
            hiding(~shown | ((torch.arange(3)[:, None] < 2) != (torch.arange(72) < 40))),
        )[0]

    check_with_gradients(
        operator, definition, normal(3, 4, 24), normal(72, 2, 24), normal(72, 2, 16)
    )


def sparse(q, k, v, q_rope, k_rope, indices, size=1, mode=3):
    shown = (indices[:, 0, :, None] == torch.arange(len(k)) // size).any(1)
    bias = hiding(~shown) + (causal(len(q), len(k)) if mode == 3 else 0)
    return attend(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), v, 0.04, bias)[0]


@pytest.mark.parametrize(("size", "mode"), [(1, 3), (2, 3), (2, 0)])
def test_sparse_flash_attention(size, mode, tier):
    indices = torch.stack([torch.randperm(12 // size)[:5] for _ in range(6)]).view(2, 3, 1, 5).int()
    indices[0, 1, 0, 3:] = -1

    def operator(q, k, v, q_rope, k_rope):
        options = {"sparse_block_size": size, "sparse_mode": mode, "return_softmax_lse": True}
        return torch_npu.npu_sparse_flash_attention(
            q,
            k,
            v,
            indices.npu(),
            0.04,
            query_rope=q_rope,
            key_rope=k_rope,
            attention_mode=2,
            **options,
        )[0]

    def definition(*inputs):
        return torch.stack(
            [sparse(*item, size, mode) for item in zip(*inputs, indices, strict=True)]
        )

    shapes = (3, 4, 512), (12, 1, 512), (12, 1, 512), (3, 4, 64), (12, 1, 64)
    check_with_gradients(operator, definition, *(normal(2, *shape) for shape in shapes))


def test_a_sink_takes_its_share(ascend950):
    (args, _), sinks = sparse_sample(), torch.tensor([1.0, -2.0])
    plain, most, total = torch_npu.npu_sparse_flash_attention(*args, return_softmax_lse=True)
    share = (most + total.log() - sinks.npu()).sigmoid().squeeze(1).unsqueeze(-1)
    out = torch_npu.npu_sparse_flash_attention(*args, sinks=sinks.npu())[0]
    assert_near(out, plain.cpu().double() * share.cpu(), 2)


def best_keys(q, k, weights, count):
    scores = torch.einsum("in,inj->ij", weights.double(), (q.double() @ k.double()[:, 0].T).relu())
    values, order = (scores + causal(len(q), len(k))).sort(stable=True, descending=True)
    order = order.masked_fill(values == -math.inf, -1)
    return torch.nn.functional.pad(order, (0, count), value=-1)[:, None, :count].int(), values[
        :, None, :count
    ]


def test_the_indexer_feeds_sparse_attention_over_pages(tier):
    table, counts, contexts = ints([2, 0], [1, 7]), [3, 4], [27, 5]
    index_q, index_k, weights = normal(7, 8, 128), normal(3, 16, 1, 128), normal(7, 8)
    common = npu(
        {"actual_seq_lengths_query": ints(3, 7), "block_table": table, "layout_query": "TND"}
    )
    indices, _ = torch_npu.npu_lightning_indexer(
        *npu((index_q, index_k, weights)),
        actual_seq_lengths_key=int32(*contexts),
        layout_key="PA_BSND",
        sparse_count=6,
        **common,
    )
    q, q_rope, latent, rope = (
        normal(7, 2, 512),
        normal(7, 2, 64),
        normal(3, 16, 1, 512),
        normal(3, 16, 1, 64),
    )
    out, *_ = torch_npu.npu_sparse_flash_attention(
        *npu((q, latent, latent)),
        indices,
        0.04,
        query_rope=q_rope.npu(),
        key_rope=rope.npu(),
        actual_seq_lengths_kv=int32(*contexts),
        layout_kv="PA_BSND",
        attention_mode=2,
        **common,
    )
    for i, rows in enumerate(torch.arange(7).split(counts)):
        keys, k, k_rope = (
            sequence_in(cache, table[i] % 3, contexts[i]) for cache in (index_k, latent, rope)
        )
        chosen, _ = best_keys(index_q[rows], keys, weights[rows], 6)
        assert torch.equal(indices.cpu()[rows], chosen)
        assert_near(out.cpu()[rows], sparse(q[rows], k, k, q_rope[rows], k_rope, chosen))


def test_the_indexers_values_and_its_quantised_form(tier):
    q, k = (torch.randint(-3, 4, (2, *shape, 128), dtype=torch.int8) for shape in [(3, 8), (11, 1)])
    weights, q_scale, k_scale = normal(2, 3, 8), normal(2, 3, 8), normal(2, 11, 1)
    _, values = torch_npu.npu_lightning_indexer(
        *npu((q.to(FP16), k.to(FP16), weights)), sparse_count=4, return_value=True
    )
    assert_near(values[1], best_keys(q[1], k[1], weights[1], 4)[1])
    indices = torch_npu.npu_quant_lightning_indexer(
        *npu((q, k, weights, q_scale, k_scale)), 0, 0, sparse_count=4
    )
    real = (x[1].double() * scale[1, ..., None] for x, scale in [(q, q_scale), (k, k_scale)])
    assert torch.equal(indices[1].cpu(), best_keys(*real, weights[1], 4)[0])


def test_the_indexers_gradient():
    def operator(*inputs):
        return torch_npu.npu_lightning_indexer(*inputs, sparse_count=4, return_value=True)[1]

    def definition(*inputs):
        return torch.stack([best_keys(*item, 4)[1] for item in zip(*inputs, strict=True)])

    check_with_gradients(
        operator, definition, normal(2, 3, 8, 128), normal(2, 9, 1, 128), normal(2, 3, 8)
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

    check_with_gradients(lambda *x: forward(*x)[0], definition, *inputs)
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


def qkv(*shape):
    return [half(*shape) for _ in range(3)]


def block_sample():
    lengths = {"actual_seq_lengths": [3], "actual_seq_lengths_kv": [3]}
    return call(
        *map(trained, qkv(3, 1, 128)),
        int8(1, 1, 2, 1).fill_(1),
        [2, 128],
        scale_value=0.1,
        **lengths,
    )


def block_gradient():
    saved = half(3, 1, 128), single(3, 1, 1), int8(1, 1, 1, 1).fill_(1)
    return call(half(3, 1, 128), *qkv(3, 1, 128), *saved, None, [3], [3], "TND", "TND", 1, 0.1)


def nsa(*tensors):
    return call(
        *tensors, int32([[1]], [[0]]), 0.2, 1, 1, 1, actual_seq_qlen=[2], actual_seq_kvlen=[2]
    )


def sparse_sample(prepare=lambda x: x, **options):
    inputs = half(1, 2, 2, 512), half(1, 3, 1, 512), half(1, 3, 1, 512)
    return call(*map(prepare, inputs), int32([[[1, -1]], [[2, 0]]]), 0.04, **options)


def sparse_gradient():
    saved = half(1, 2, 2, 512), half(1, 2, 2, 512), single(1, 1, 2, 2), single(1, 1, 2, 2)
    return call(*sparse_sample()[0][:4], *saved, 0.04, 1)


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
    "npu.npu_block_sparse_attention": block_sample,
    "npu.npu_block_sparse_attention_backward": block_gradient,
    "npu.npu_nsa_select_attention": lambda: nsa(*map(trained, qkv(2, 1, 16))),
    "npu.npu_nsa_select_attention_grad": lambda: nsa(
        half(2, 1, 16), *qkv(2, 1, 16), half(2, 1, 16), single(2, 1, 8), single(2, 1, 8)
    ),
    "npu.npu_sparse_flash_attention": lambda: sparse_sample(trained, return_softmax_lse=True),
    "npu.npu_sparse_flash_attention_grad": sparse_gradient,
    "npu.npu_lightning_indexer": lambda: call(
        half(2, 2, 8, 128), half(2, 5, 1, 128), half(2, 2, 8), sparse_count=3
    ),
    "npu.npu_lightning_indexer_grad": lambda: call(
        half(1, 1, 8, 128), half(1, 5, 1, 128), half(1, 1, 2), int32([[3, -1]]), half(1, 1, 8)
    ),
    "npu.npu_quant_lightning_indexer": lambda: call(
        int8(2, 2, 8, 128),
        int8(2, 5, 1, 128),
        half(2, 2, 8),
        half(2, 2, 8),
        half(2, 5, 1),
        0,
        0,
        sparse_count=3,
    ),
    "npu.npu_fusion_attention_v2": fusion,
    "npu.npu_fusion_attention_grad_v2": fusion_gradient,
    "npu.npu_attention_update": lambda: call([single(3), single(3)], [half(3, 8), half(3, 8)], 1),
    "npu.npu_ring_attention_update": lambda: call(
        *(x for _ in range(2) for x in (half(3, 2, 8), single(2, 2, 3, 8), single(2, 2, 3, 8)))
    ),
}


@refusal_rows([
    ("npu.npu_block_sparse_attention", {"block_shape": [2, 64]}, "a multiple of 128 keys"),
    ("npu.npu_block_sparse_attention", {"block_shape": [1, 128]}, "must have shape [1, 1, 3, 1]"),
    ("npu.npu_block_sparse_attention", {"actual_seq_lengths_kv": None}, "must be specified"),
    ("npu.npu_nsa_select_attention", {"topk_indices": ints([[2]], [[0]])}, "-1 to 1, but got 2"),
    ("npu.npu_sparse_flash_attention", {"sparse_indices": ints([[[0]], [[3]]])}, "but got 3"),
    ("npu.npu_sparse_flash_attention", {"sinks": torch.ones(2)}, "needs an Ascend 950"),
    ("npu.npu_lightning_indexer", {"actual_seq_lengths_key": ints(5, 6)}, "0 to 5, but got 6"),
    ("npu.npu_lightning_indexer", {"layout_key": "TND"}, "must be one of 'BSND', 'PA_BSND'"),
    ("npu.npu_fusion_attention_v2", {"pse": torch.ones(2), "pse_type": 2}, "not implemented"),
    ("npu.npu_attention_update", {"lse": [torch.ones(3)]}, "but got 1 and 2"),
    ("npu.npu_ring_attention_update", {"cur_softmax_sum": torch.ones(3)}, "shape [2, 2, 3, 8]"),
])  # fmt: skip
def test_refusals(name, changes, message):
    check_refusal(SAMPLES, name, changes, message)
