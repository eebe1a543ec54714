import pytest
import torch
import torch.nn.functional as F
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import FP16, INT8, INT32, assert_refuses, assert_same, call, ones
from torch_npu import (
    npu_moe_gating_top_k,
    npu_moe_gating_top_k_softmax,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
)


def int32(*values):
    return torch.tensor(values, dtype=INT32).npu()


def ranked(values):
    return sorted(range(len(values)), key=lambda i: -values[i])


@every_float
@pytest.mark.parametrize(("wanted", "kept"), [(None, 57), (99, 57), (20, 20), (-7, 50)])
def test_permute_and_unpermute(tier, dtype, wanted, kept):
    tokens, experts = torch.randn(19, 53).to(dtype), torch.randint(5, (19, 3))
    order = torch.tensor(ranked((-experts).flatten().tolist()))
    _, rows = call(npu_moe_token_permute, tokens, experts, wanted)
    assert rows.dtype == INT32
    assert_same(rows, order.argsort())
    check_with_gradients(
        lambda x: npu_moe_token_permute(x, experts.npu(), wanted)[0],
        lambda x: x[order[:kept] // 3],
        tokens,
    )

    def restored(x):
        return F.pad(x, (0, 0, 0, 57 - kept))[rows.long()]

    permuted = torch.randn(kept, 53).to(dtype)
    check_with_gradients(lambda x: npu_moe_token_unpermute(x, rows.npu()), restored, permuted)
    for probs in torch.rand(19, 3), torch.rand(19, 3).to(dtype):
        check_with_gradients(
            lambda x, p: npu_moe_token_unpermute(x, rows.npu(), p),
            lambda x, p: (restored(x).view(19, 3, 53) * p[..., None]).sum(1),
            permuted,
            probs,
            atol=1e-5,
        )


def test_one_expert_each_repeated_rows_and_no_tokens():
    tokens = torch.arange(6, dtype=INT8).view(2, 3).T
    permuted, rows = call(npu_moe_token_permute, tokens, torch.tensor([4, 0, 4], dtype=INT32))
    assert (permuted.tolist(), rows.tolist()) == ([[1, 4], [0, 3], [2, 5]], [1, 0, 2])
    check_with_gradients(
        lambda x: npu_moe_token_unpermute(x, int32(1, 1, 0)),
        lambda x: x[[1, 1, 0]],
        torch.randn(3, 4),
    )
    permuted, rows = call(npu_moe_token_permute, torch.ones(0, 4), torch.ones(0, 2, dtype=INT32))
    assert call(npu_moe_token_unpermute, permuted, rows, torch.ones(0, 2)).shape == (0, 4)


def test_the_older_gradient_operators():
    x, dy, rows = ones(2, 3), torch.randn(4, 3).npu(), int32(2, 0, 3, 1)
    dx = torch.ops.npu.npu_moe_token_permute_grad(x, dy, int32([1, 0], [1, 0]), rows)
    assert_same(dx, torch.stack([dy[2] + dy[0], dy[3] + dy[1]]))
    dpermuted, dprobs = torch.ops.npu.npu_moe_token_unpermute_grad(dy, x, rows, 2 * ones(2, 2))
    assert dpermuted.eq(2).all()
    assert_rounds(dprobs, dy.cpu().double().sum(1)[[2, 0, 3, 1]].view(2, 2))


@every_float
def test_gating_by_softmax(dtype):
    x = torch.stack([torch.randperm(11) // 2 for _ in range(6)]).to(dtype).view(2, 3, 11)
    finished = torch.tensor([[False, True, False], [False, False, True]])
    y, experts, rows = call(npu_moe_gating_top_k_softmax, x, finished, 4)
    chosen = torch.tensor([[ranked(row)[:4] for row in batch] for batch in x.tolist()])
    assert_rounds(y, x.double().softmax(-1).gather(-1, chosen))
    assert_same(experts, chosen.masked_fill(finished[..., None], 11))
    assert rows.view(6, 4).tolist() == [[token + 6 * i for i in range(4)] for token in range(6)]


def choose(scores, k, group_size, kept, best_of):
    groups = [scores[i : i + group_size] for i in range(0, len(scores), group_size)]
    winners = ranked([sum(sorted(group)[-best_of:]) for group in groups])[:kept]
    return [i for i in ranked(scores) if i // group_size in winners][:k]


@every_float
@pytest.mark.parametrize("norm_type", [0, 1])
@pytest.mark.parametrize(("count", "kept", "mode"), [(1, 1, 0), (4, 2, 0), (4, 2, 1)])
def test_gating_by_groups(dtype, norm_type, count, kept, mode):
    x, bias = torch.randn(9, 20).to(dtype), (torch.randn(20) / 9).to(dtype)
    options = {"k_group": kept, "group_count": count, "group_select_mode": mode}
    options |= {"norm_type": norm_type, "routed_scaling_factor": 2.5, "eps": 0.1}

    def normal(x):
        return x.sigmoid() if norm_type else x.softmax(1)

    biased = (normal(x.double()) + bias).tolist()
    chosen = torch.tensor([choose(row, 3, 20 // count, kept, mode + 1) for row in biased])

    def weights(x):
        y = normal(x).gather(1, chosen)
        return 2.5 * (y / (y.sum(1, keepdim=True) + 0.1) if norm_type else y)

    _, experts, scores = call(npu_moe_gating_top_k, x, 3, bias=bias, out_flag=True, **options)
    assert_same(experts, chosen)
    assert_rounds(scores, normal(x.double()))
    check_with_gradients(
        lambda x: npu_moe_gating_top_k(x, 3, bias=bias.npu(), **options)[0], weights, x
    )


def test_gating_by_a_table():
    x, ids, table = torch.randn(3, 8), torch.tensor([4, 0, 4]), torch.randint(8, (5, 2))
    y, experts, _ = call(npu_moe_gating_top_k, x, 2, input_ids=ids, tid2eid=table)
    assert_same(experts, table[ids])
    assert_rounds(y, x.double().softmax(1).gather(1, table[ids]))


EXPERT_IDX = torch.tensor([[3, 1], [0, 3], [5, 3], [-1, 1]], dtype=INT32)


def route(x, **options):
    usual = {"expert_num": 5, "expert_tokens_num_flag": True}
    return call(npu_moe_init_routing_v2, x, EXPERT_IDX, **usual | options)


@pytest.mark.parametrize("dtype", [FP16, INT8], ids=str)
def test_routing(dtype):
    x, scale = torch.randint(1, 99, (4, 7)).to(dtype), torch.rand(4)
    expanded, rows, ends, scales = route(x, scale=scale)
    assert_same(expanded[:6], x[[1, 0, 3, 0, 1, 2]])
    assert_same(scales[:6], scale[[1, 0, 3, 0, 1, 2]])
    assert (expanded[6:] == -128 if dtype == INT8 else expanded[6:].isnan()).all()
    assert scales[6:].isnan().all()
    assert (rows.tolist(), ends.tolist()) == ([3, 1, 0, 4, -1, 5, -1, 2], [1, 3, 3, 6, 6])

    options = {"active_expert_range": [1, 4], "active_num": 3, "row_idx_type": 1}
    expanded, rows, sizes, _ = route(x, expert_tokens_num_type=1, **options)
    assert_same(expanded, x[[0, 3, 0]])
    assert (rows.tolist()[:5], sizes.tolist()) == ([1, 7, 0, 3, 5], [2, 0, 3])
    pairs = route(x, expert_tokens_num_type=2, **options)[2]
    assert pairs.tolist() == [[1, 2], [3, 3], [0, 0], [0, 0], [0, 0]]

    expanded, rows, sizes, _ = route(
        x, drop_pad_mode=1, expert_capacity=2, expert_tokens_num_type=1
    )
    assert_same(expanded, F.pad(x, (0, 0, 0, 1))[[1, 4, 0, 3, 4, 4, 0, 1, 4, 4]].view(5, 2, 7))
    assert (rows.tolist(), sizes.tolist()) == ([6, 2, 0, 7, -1, -1, -1, 3], [1, 2, 0, 3, 0])


def test_routing_with_quantisation():
    x = torch.randn(4, 37).bfloat16()
    rows = x[[0, 3, 0, 1, 2]].double()
    options = {"active_expert_range": [1, 4], "active_num": 5}
    y = route(x, quant_mode=0, scale=torch.tensor([64.0]), offset=torch.tensor([3.0]), **options)[0]
    assert_same(y, (rows * 64 + 3).round().clamp(-128, 127))
    each = torch.randn(3, 37)
    for smooth, factors in (None, 1), (each[:1], each[0]), (each, each[[0, 0, 2, 2, 2]]):
        y, _, _, scales = route(x, quant_mode=1, scale=smooth, **options)
        exact = (rows * factors).abs().amax(1) / 127
        assert y.dtype == INT8
        assert_rounds(scales, exact, atol=0)
        assert (y - rows * factors / exact[:, None]).abs().max() < 0.5001


def test_a_whole_expert_layer():
    x, logits, weight = torch.randn(23, 16), torch.randn(23, 6), torch.randn(6, 16, 10) / 4
    probs, experts, _ = npu_moe_gating_top_k_softmax(logits.npu(), k=2)
    expanded, rows, ends, _ = npu_moe_init_routing_v2(
        x.npu(), experts, expert_num=6, expert_tokens_num_flag=True
    )
    (hidden,) = torch_npu.npu_grouped_matmul(
        [expanded], [weight.npu()], group_list=ends, split_item=2, group_type=0
    )
    y = npu_moe_token_unpermute(torch_npu.npu_swiglu(hidden), rows, probs)
    weights, chosen = logits.double().softmax(1).topk(2)
    gate, up = torch.einsum("tk,tckn->tcn", x.double(), weight.double()[chosen]).chunk(2, -1)
    assert_rounds(y, (F.silu(gate) * up * weights[..., None]).sum(1))


def usual(name):
    x = ones(2, 8)
    return {
        "token_permute": {"tokens": x, "indices": int32(0, 1)},
        "token_unpermute": {"permuted_tokens": x, "sorted_indices": int32(1, 0)},
        "gating_top_k_softmax": {"x": x},
        "gating_top_k": {"x": x, "k": 2},
        "gating_top_k_backward": {"x_norm": x, "grad_y": ones(2, 1), "expertIdx": int32([0], [1])},
        "init_routing_v2": {"x": x, "expert_idx": int32([0], [1]), "expert_num": 4},
    }[name]


def test_bad_input():
    table = int32([0, 1], [2, 8])
    for name, changes, message in [
        ("token_permute", {"indices": int32(0, 1, 2)}, "indices must have shape [2]"),
        ("token_permute", {"indices": ones(2)}, "indices must be int32 or int64"),
        (
            "token_unpermute",
            {"sorted_indices": int32(0, 2)},
            "from 0 to 1, but got 2 at position 1",
        ),
        ("token_unpermute", {"sorted_indices": int32(-1, 0)}, "from 0 to 1, but got -1"),
        ("token_unpermute", {"probs": ones(2, 2)}, "sorted_indices must have shape [4]"),
        ("gating_top_k_softmax", {"k": 9}, "The k should be in [0, 8]"),
        ("gating_top_k_softmax", {"finished": ones(2)}, "finished must be bool"),
        ("gating_top_k", {"group_count": 3}, "group_count must divide the 8 experts"),
        ("gating_top_k", {"group_count": 2, "k": 5}, "k must be from 1 to the 4 experts"),
        ("gating_top_k", {"k_group": 2}, "k_group must be from 1 to group_count = 1"),
        ("gating_top_k", {"input_ids": int32(0, 2), "tid2eid": table}, "input_ids must be from 0"),
        ("gating_top_k", {"input_ids": int32(0, 1), "tid2eid": table}, "from 0 to 7, but got 8"),
        ("gating_top_k_backward", {"expertIdx": int32([0], [8])}, "expertIdx must be from 0 to 7"),
        ("init_routing_v2", {"expert_idx": int32([0], [5])}, "expert_idx must be from -1 to 4"),
        ("init_routing_v2", {"expert_num": -1}, "expert_num must be from 1 to 10240"),
        ("init_routing_v2", {"active_expert_range": [2, 5]}, "a start and a later end"),
        ("init_routing_v2", {"drop_pad_mode": 1}, "expert_capacity must be from 1"),
        ("init_routing_v2", {"quant_mode": 0}, "quant_mode 0 needs scale and offset"),
        ("init_routing_v2", {"quant_mode": 1, "scale": ones(2, 8)}, "shape [1, 8] or [4, 8]"),
    ]:
        assert_refuses(f"npu_moe_{name}", usual(name) | changes, message)


def test_what_is_not_implemented():
    for name, argument, value in [
        ("token_permute", "padded_mode", True),
        ("token_unpermute", "padded_mode", True),
        ("gating_top_k", "renorm", 1),
        ("gating_top_k", "norm_type", 2),
        ("init_routing_v2", "quant_mode", 2),
        ("init_routing_v2", "x_dtype", torch_npu.float4_e2m1fn_x2),
    ]:
        arguments = usual(name) | {argument: value}
        assert_refuses(f"npu_moe_{name}", arguments, argument, NotImplementedError)
