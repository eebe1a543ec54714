import itertools

import pytest
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import BF16, FP16, FP32, assert_same
from low_precision import call as run
from samples import assert_sample_refuses, call, half, int32, on_950, single, trained


@every_float
@pytest.mark.parametrize("renorm", [0, 1])
def test_softmax_gate(dtype, renorm):
    x, finished = torch.randn(2, 5, 19).to(dtype), torch.rand(2, 5) < 0.3
    y, experts, scores = run(
        torch_npu.npu_moe_gating_top_k_softmax_v2, x, k=3, finished=finished, renorm=renorm,
        output_softmax=True,
    )  # fmt: skip
    exact = x.double().softmax(-1)
    weights, best = (part[..., :3] for part in exact.sort(stable=True, descending=True))
    assert_rounds(y, weights / weights.sum(-1, keepdim=True) if renorm else weights)
    assert_same(experts, best.masked_fill(finished[..., None], 19))
    assert_rounds(scores, torch.empty(0).double() if renorm else exact)


@pytest.mark.parametrize("by_token", [0, 1])
def test_update_expert(ascend950, by_token):
    table = torch.tensor([[1, 7, 0, 0], [3, 1, 2, 3], [2, 5, 6, 0]]).int()
    ids, scales, threshold = torch.randint(3, (9, 2)), torch.rand(9, 2), torch.tensor([0.3, 0.5])
    active = torch.arange(9) < 7
    balanced, kept = run(
        torch_npu.npu_moe_update_expert, ids, table, expert_scales=scales, active_mask=active,
        pruning_threshold=threshold, local_rank_id=6, world_size=8, balance_mode=by_token,
    )  # fmt: skip
    for token, choice in itertools.product(range(9), range(2)):
        count, *replicas = table[ids[token, choice]].tolist()
        # Rank 6 of 8 lies in the last half, and in the last third.
        assert balanced[token, choice] == replicas[token % count if by_token else count - 1]
        weighs = scales[token, choice] >= threshold[choice] * scales[token].sum()
        assert kept[token, choice] == (weighs and token < 7)


@pytest.mark.parametrize("active", [4, 99])
def test_the_first_routing_and_its_counts(active):
    x, experts = torch.randn(7, 33).half(), torch.randint(6, (7, 3)).int()
    row_idx = torch.arange(21).view(3, 7).T.int()
    rows, index, ordered = run(torch_npu.npu_moe_init_routing, x, row_idx, experts, active)
    order = sorted(itertools.product(range(7), range(3)), key=lambda pair: experts[pair].item())
    assert_same(rows, x[[token for token, _ in order[: 3 * active]]])
    assert index.tolist() == [order.index((t, c)) for c in range(3) for t in range(7)]
    assert ordered.tolist() == [experts[pair] for pair in order]
    ends = run(torch_npu.npu_moe_compute_expert_tokens, ordered, 5)
    assert ends.tolist() == [(experts <= e).sum() for e in range(5)]


def test_quantising_routing():
    x, experts = torch.randn(7, 33).half(), torch.randint(4, (7, 2)).int()
    sizes = experts.flatten().bincount(minlength=4)
    route = torch_npu.npu_moe_init_routing_quant
    codes, index, ends, nothing, scales = route(
        x.npu(), experts.npu(), expert_num=4, expert_tokens_num_mode=1
    )
    exact = x.double().repeat_interleave(2, 0)
    assert_rounds(scales[index], exact.abs().amax(1) / 127)
    assert (codes[index].cpu() - exact / scales[index, None].cpu()).abs().max() < 0.5001
    assert (ends.tolist(), ends.dtype, nothing) == (sizes.cumsum(0).tolist(), torch.int32, None)

    codes, index, nothing, before, scales = route(
        x.npu(), experts.npu(), scale=single(1).fill_(8), offset=single(1).fill_(2), expert_num=4,
        quant_mode=0, drop_pad_mode=1, expert_capacity=3, expert_tokens_before_capacity_flag=True,
    )  # fmt: skip
    kept = (index >= 0).cpu()
    assert kept.sum() == sizes.clamp(max=3).sum()
    assert_same(codes.flatten(0, 1)[index][kept], (exact * 8 + 2).round()[kept])
    assert (before.tolist(), nothing, scales) == (sizes.tolist(), None, None)


@pytest.mark.parametrize("idx_type", [0, 1])
def test_re_routing(ascend950, idx_type):
    counts = torch.tensor([[2, 0, 3], [1, 4, 0]])
    tokens, scales = torch.randn(10, 7).half(), torch.rand(10)
    rows, row_scales, index, sizes = run(
        torch_npu.npu_moe_re_routing, tokens, counts, per_token_scales=scales, idx_type=idx_type
    )
    order = [0, 1, 5, 6, 7, 8, 9, 2, 3, 4]
    assert_same(rows, tokens[order])
    assert_same(row_scales, scales[order])
    assert index.tolist() == ([order.index(i) for i in range(10)] if idx_type else order)
    assert sizes.tolist() == [3, 4, 3]


@every_float
@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("plain", [False, True])
def test_finalize_routing(tier, dtype, mode, plain):
    shapes = [(15, 37), (5, 37), (5, 37), (4, 37), (5, 3)]
    rows, skip1, skip2, bias, scales = (torch.randn(shape).to(dtype) for shape in shapes)
    index, experts = torch.randperm(15).int() - mode % 2, torch.randint(4, (5, 3)).int()
    extras = [None] * 4 if plain else [skip1, skip2, bias, scales]
    y = run(
        torch_npu.npu_moe_finalize_routing, rows.view(3, 5, 37) if mode % 2 else rows, *extras,
        index, None if plain else experts, mode, 3 if plain else 1,
    )  # fmt: skip
    exact = torch.zeros(5, 37).double() if plain else skip1.double() + skip2
    for token, choice in itertools.product(range(5), range(3)):
        source = index[token * 3 + choice if mode >= 2 else choice * 5 + token]
        row = rows[source].double() * (source >= 0)
        exact[token] += (
            row if plain else scales[token, choice] * (row + bias[experts[token, choice]])
        )
    assert_rounds(y, exact)


TOKENS, EXPERTS = 7, 5


def routed(padded):
    """A map, the token and expert of each permuted row, and the operators' sorted_indices."""
    flags = torch.rand(TOKENS, EXPERTS).argsort(1) < 2
    pairs = []
    for expert in range(EXPERTS):
        own, others = ([t for t in range(TOKENS) if flags[t, expert] == v] for v in (True, False))
        pairs += [(token, expert) for token in ((own + others)[:3] if padded else own)]
    token, expert = torch.tensor(pairs).T
    indices = token if padded else torch.tensor([pairs.index(pair) for pair in sorted(pairs)])
    return flags.npu(), token, expert, indices.int().npu()


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_permuting_by_a_map(dtype, padded):
    flags, token, expert, indices = routed(padded)

    def permute(x, probs):
        rows, weights, got = torch_npu.npu_moe_token_permute_with_routing_map(
            x, flags, probs=probs, num_out_tokens=len(token), drop_and_pad=padded
        )
        assert_same(got, indices)
        return torch.cat([rows, weights[:, None]], 1)

    def definition(x, probs):
        return torch.cat([x[token], probs[token, expert, None]], 1)

    inputs = torch.randn(TOKENS, 19).to(dtype), torch.rand(TOKENS, EXPERTS).to(dtype)
    check_with_gradients(permute, definition, *inputs)

    dy, exact = torch.randn(len(token), 20).to(dtype), [trained(x.double()) for x in inputs]
    gradients = torch_npu.npu_moe_token_permute_with_routing_map_grad(
        dy[:, :19].npu(), dy[:, 19].npu(), indices, flags, EXPERTS, TOKENS, padded
    )
    definition(*exact).backward(dy.double())
    for gradient, x in zip(gradients, exact, strict=True):
        assert_rounds(gradient, x.grad)


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_unpermuting_by_a_map(dtype, padded):
    flags, token, expert, indices = routed(padded)
    shape, options = [TOKENS, 19], {"routing_map": flags, "drop_and_pad": padded}

    def unpermute(rows, probs=None):
        operator = torch_npu.npu_moe_token_unpermute_with_routing_map
        return operator(rows, indices, shape, probs=probs, **options)

    def definition(rows, probs=None):
        weights = 1 if probs is None else probs[token, expert]
        return ((torch.arange(TOKENS)[:, None] == token) * weights).double() @ rows

    inputs = torch.randn(len(token), 19).to(dtype), torch.rand(TOKENS, EXPERTS).to(dtype)
    check_with_gradients(unpermute, definition, *inputs)
    check_with_gradients(unpermute, definition, inputs[0])

    rows, probs = (x.npu() for x in inputs)
    _, order, owners, _ = torch_npu._npu_moe_token_unpermute_with_routing_map(
        rows, indices, shape, probs=probs, **options
    )
    dy, exact = torch.randn(shape).to(dtype), [trained(x.double()) for x in inputs]
    gradients = torch_npu.npu_moe_token_unpermute_with_routing_map_grad(
        dy.npu(), order, owners, flags, rows, probs, padded, shape
    )
    definition(*exact).backward(dy.double())
    for gradient, x in zip(gradients, exact, strict=True):
        assert_rounds(gradient, x.grad)


def choices():
    return int32([1, 0], [2, 1])


def flags():
    return int32([1, 1, 0], [0, 1, 1]).bool()


def order():
    return int32(0, 1, 2, 3)


def unpermuted(**options):
    probs = {"probs": trained(half(2, 3)), "routing_map": flags()}
    return call(trained(half(4, 8)), order(), [2, 8], **probs, **options)


SAMPLES = {
    "npu.npu_moe_gating_top_k_softmax": lambda: call(half(3, 8), k=2),
    "npu.npu_moe_gating_top_k": lambda: call(trained(half(3, 8)), 2, group_count=2, out_flag=True),
    "npu.npu_moe_gating_top_k_backward": lambda: call(single(2, 8), half(2, 2), choices()),
    "npu.npu_moe_init_routing_v2": lambda: call(half(2, 8), choices(), expert_num=3),
    "npu.npu_moe_token_permute": lambda: call(trained(half(2, 8)), choices()),
    "npu.npu_moe_token_permute_grad": lambda: call(half(2, 8), half(4, 8), choices(), order()),
    "npu.npu_moe_token_permute_grad_v2": lambda: call(half(4, 8), order(), 2, torch.float16, 2),
    "npu.npu_moe_token_unpermute": lambda: call(trained(half(4, 8)), order(), trained(half(2, 2))),
    "npu.npu_moe_token_unpermute_grad": lambda: call(half(4, 8), half(2, 8), order(), half(2, 2)),
    "npu.npu_moe_token_unpermute_grad_v2": lambda: call(half(4, 8), order(), 4, torch.float16),
    "npu.npu_moe_gating_top_k_softmax_v2": lambda: call(half(3, 8), k=2, output_softmax=True),
    "npu.npu_moe_update_expert": on_950(
        lambda: call(
            choices(), int32([1, 0, 0], [2, 1, 2], [1, 3, 0]), expert_scales=single(2, 2),
            pruning_threshold=single(2), local_rank_id=1, world_size=2,
        )
    ),
    "npu.npu_moe_init_routing": lambda: call(half(2, 8), order().view(2, 2), choices(), 2),
    "npu.npu_moe_init_routing_quant": lambda: call(
        half(2, 8), choices(), expert_num=3, expert_tokens_num_mode=2
    ),
    "npu.npu_moe_compute_expert_tokens": lambda: call(order(), 4),
    "npu.npu_moe_re_routing": lambda: call(half(4, 8), choices(), per_token_scales=single(4)),
    "npu.npu_moe_finalize_routing": lambda: call(
        half(4, 8), half(2, 8), None, half(3, 8), half(2, 2), order(), choices()
    ),
    "npu.npu_moe_token_permute_with_routing_map": lambda: call(
        trained(half(2, 8)), flags(), probs=trained(half(2, 3)), num_out_tokens=4
    ),
    "npu.npu_moe_token_permute_with_routing_map_grad": lambda: call(
        half(4, 8), half(4), order(), flags(), 3, 2, False
    ),
    "npu.npu_moe_token_unpermute_with_routing_map": unpermuted,
    "npu._npu_moe_token_unpermute_with_routing_map": unpermuted,
    "npu.npu_moe_token_unpermute_with_routing_map_grad": lambda: call(
        half(2, 8), order(), order(), flags(), half(4, 8), half(2, 3), False, [2, 8]
    ),
}  # fmt: skip


@pytest.mark.parametrize(("name", "changes", "message"), [
    ("gating_top_k_softmax_v2", lambda: {"k": 9}, "The k should be in [0, 8]"),
    ("update_expert", lambda: {"eplb_table": int32([1, 0], [2, 1], [1, 3])}, "1 to 1 replicas"),
    ("update_expert", lambda: {"expert_ids": choices() + 1}, "from 0 to 2, but got 3"),
    ("init_routing", lambda: {"row_idx": choices() * 2}, "row_idx must be from 0 to 3, but got 4"),
    ("init_routing_quant", lambda: {"quant_mode": -1}, "quant_mode must be one of 0, 1"),
    ("compute_expert_tokens", lambda: {"sorted_expert_for_source_row": int32(1, 0)}, "decrease"),
    ("re_routing", lambda: {"tokens": half(3, 8), "per_token_scales": None}, "add up to the 3"),
    ("finalize_routing", lambda: {"expanded_src_to_dst_row": order() + 1}, "-1 to 3, but got 4"),
    ("finalize_routing", lambda: {"bias": half(2, 8)}, "from 0 to 1, but got 2"),
    ("token_permute_with_routing_map", lambda: {"num_out_tokens": 2}, "each token's experts"),
    ("token_unpermute_with_routing_map", lambda: {"drop_and_pad": True}, "from 0 to 1, but got 2"),
])  # fmt: skip
def test_refusals(ascend950, name, changes, message):
    assert_sample_refuses(SAMPLES, f"npu_moe_{name}", changes(), message)
