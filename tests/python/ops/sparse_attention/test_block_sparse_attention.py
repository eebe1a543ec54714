import torch
import torch_npu
from refusals import assert_refuses, refusals
from samples import arguments_of, call, half, int8, single, trained
from serving_reference import (
    assert_near,
    attend,
    check_near_with_gradients,
    every_half,
    hiding,
    normal,
    npu,
)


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

    check_near_with_gradients(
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


SAMPLES = {
    "npu.npu_block_sparse_attention": block_sample,
    "npu.npu_block_sparse_attention_backward": block_gradient,
}
STATISTICS = {"npu.npu_block_sparse_attention": {1}}


@refusals(("name", "changes", "message"), [
    ("npu.npu_block_sparse_attention", {"block_shape": [2, 64]}, "a multiple of 128 keys"),
    ("npu.npu_block_sparse_attention", {"block_shape": [1, 128]}, "must have shape [1, 1, 3, 1]"),
    ("npu.npu_block_sparse_attention", {"actual_seq_lengths_kv": None}, "must be specified"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
