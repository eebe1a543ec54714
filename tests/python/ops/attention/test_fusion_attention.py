import itertools

import numpy as np
import pytest
import samples
import torch
import torch_npu
from attention_reference import (
    BF16,
    FP16,
    FP32,
    arrange,
    attend,
    check,
    on_npu,
    operands,
    outside,
    scores_of,
    triangle,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from refusals import OfValues, assert_refuses, refusals
from torch._subclasses import FakeTensorMode
from torch.testing._internal.optests import aot_autograd_check

LAYOUTS = ["BSH", "SBH", "BSND", "BNSD"]
SCALE = 0.2
V1, V2, V3 = (getattr(torch_npu, f"npu_fusion_attention{form}") for form in ("", "_v2", "_v3"))
WINDOW = dict.fromkeys([V1, V3], ("pre_tockens", "next_tockens")) | {
    V2: ("pre_tokens", "next_tokens")
}
forms = pytest.mark.parametrize("operator", [V1, V2, V3], ids=["v1", "v2", "v3"])


def compare(inputs, reference, layout="BNSD", operator=V1, **options):
    """Checks the result and all gradients. `inputs` names query, key, value, pse and sink."""
    exact = {name: t.double().requires_grad_() for name, t in inputs.items()}
    leaves = {name: t.npu().requires_grad_() for name, t in inputs.items()}
    given = {
        name: arrange(t, layout) if name in ("query", "key", "value") else t
        for name, t in leaves.items()
    }
    heads = inputs["query"].size(1)
    lengths = {name: options.pop(name) for name in list(options) if name.startswith("actual")}
    if operator is V3:
        lengths = {name: torch.tensor(ends) for name, ends in lengths.items()}
    results = operator(
        **given, head_num=heads, input_layout=layout, scale=SCALE, **on_npu(options), **lengths
    )
    expected = arrange(reference(*exact.values()), layout)
    dtype = inputs["query"].dtype
    assert results[0].dtype == dtype
    check(results[0], expected)
    dy = torch.randn(expected.shape).to(dtype)
    results[0].backward(dy.npu())
    expected.backward(dy.double())
    for name, leaf in leaves.items():
        # A sink's gradient is a short sum of terms of either sign, each from a rounded output.
        check(leaf.grad, exact[name].grad, BF16 if name == "sink" and dtype == FP16 else dtype)
    return results


def named(*tensors, **more):
    return dict(zip(["query", "key", "value"], tensors, strict=True), **more)


def packed(query_lengths, key_lengths, hidden=lambda index, queries, keys: None):
    """The reference for TND: one block-diagonal mask. Also gives the arguments for the lengths."""
    blocks = [
        hidden(i, *sizes) for i, sizes in enumerate(zip(query_lengths, key_lengths, strict=True))
    ]
    shown = [
        torch.ones(queries, keys) if block is None else (~block).float()
        for block, queries, keys in zip(blocks, query_lengths, key_lengths, strict=True)
    ]
    ends = [list(itertools.accumulate(lengths)) for lengths in (query_lengths, key_lengths)]
    return torch.block_diag(*shown) == 0, {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1]}


def unpack_bits(mask, *shape):
    bits = np.unpackbits(mask.cpu().numpy(), count=np.prod(shape), bitorder="little")
    return torch.from_numpy(bits).double().reshape(shape)


def dropout_bits(shape, keep, seed, offset=0):
    return torch_npu._npu_dropout_gen_mask(torch.empty(1).npu(), shape, 1 - keep, seed, offset)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tier, layout, dtype):
    for shape in [(2, 6, 2, 37, 71, 40, 24), (1, 1, 1, 1, 300, 33), (3, 2, 2, 70, 5, 16)]:
        compare(named(*operands(*shape, dtype=dtype)), lambda *qkv: attend(*qkv, SCALE), layout)


@forms
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_other_results(layout, operator):
    q, k, v = operands(2, 4, 2, 9, 13, 16)
    results = operator(
        *(arrange(t, layout).npu() for t in (q, k, v)), 4, layout.lower(), scale=SCALE
    )
    scores = scores_of(q, k, SCALE)
    most = scores.amax(-1, keepdim=True)
    check(results[1], most.expand(-1, -1, -1, 8))
    check(results[2], (scores - most).exp().sum(-1, keepdim=True).expand(-1, -1, -1, 8))
    assert (results[3].shape, results[3].dtype) == ((0,), FP16)
    if operator is not V3:
        assert results[4:] == (0, 0, 2 * 4 * 9 * 13)
    else:
        assert [(t.tolist(), t.dtype) for t in results[4:]] == [([0], torch.int64)] * 2


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, 4)])
def test_masks(tier, leading, mode):
    hidden = torch.rand(*leading, 45, 70) < 0.4
    hidden[..., 3, :] = True
    mask = hidden.to(torch.uint8) if mode else hidden.mT.contiguous().mT
    inputs = named(*operands(2, 4, 2, 45, 70, 24))
    out, *_ = compare(
        inputs, lambda *qkv: attend(*qkv, SCALE, hidden), atten_mask=mask, sparse_mode=mode
    )
    assert not out[:, :, 3].any()


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (33, 300), (150, 41)])
@pytest.mark.parametrize(
    ("mode", "before", "after"),
    [
        (0, 20, 5),
        (0, 9, -3),
        (2, 1, 1),
        (3, 1, 1),
        (4, 20, 5),
        (4, -3, 7),
        (4, 2**63 - 1, 2**63 - 1),
    ],
)
def test_bands(tier, mode, before, after, queries, keys):
    limits = (10**6, 0) if mode in (2, 3) else (min(before, 10**6), min(after, 10**6))
    hidden = outside(queries, keys, *limits, from_end=mode >= 3)
    compare(
        named(*operands(2, 2, 1, queries, keys, 24, dtype=FP32)),
        lambda *qkv: attend(*qkv, SCALE, hidden),
        atten_mask=triangle() if mode else hidden,
        sparse_mode=mode,
        pre_tockens=before,
        next_tockens=after,
    )


def test_without_a_mask_the_mode_is_ignored():
    inputs = named(*operands(1, 2, 2, 9, 9, 8))
    compare(inputs, lambda *qkv: attend(*qkv, SCALE), sparse_mode=4, pre_tockens=1, next_tockens=0)


def prefix_token():
    return torch.cat([triangle(), (torch.arange(2048) >= 1024).expand(1024, -1)])


@forms
@pytest.mark.parametrize("mode", [5, 6])
def test_prefixes(tier, mode, operator):
    prefix = [60, 35]
    hidden = torch.stack([outside(50, 80) & (torch.arange(80) >= n) for n in prefix])[:, None]
    compare(
        named(*operands(2, 2, 2, 50, 80, 16)),
        lambda *qkv: attend(*qkv, SCALE, hidden),
        operator=operator,
        atten_mask=hidden if mode == 5 else prefix_token(),
        sparse_mode=mode,
        prefix=prefix,
    )


@forms
@pytest.mark.parametrize("mode", [None, 0, 1, 2, 3, 4, 6, 7, 8])
def test_packed_sequences(tier, mode, operator):
    queries, keys, prefix = [5, 0, 40, 1, 33], [9, 2, 40, 70, 50], [6, 0, 20, 70, 30]
    corner = torch.rand(40, 70) < 0.3

    def hidden_of(i, m, n):
        band = outside(m, n, 60, -2)
        return {
            None: None,
            0: corner[:m, :n] | outside(m, n, 60, -2, from_end=False),
            1: corner[:m, :n],
            2: outside(m, n, from_end=False),
            3: outside(m, n),
            4: band,
            6: outside(m, n) & (torch.arange(n) >= prefix[i]),
            7: band if i == 4 else outside(m, n),
            8: band if i == 0 else outside(m, n, from_end=False),
        }[mode]

    hidden, lengths = packed(queries, keys, hidden_of)
    mask = (
        None
        if mode is None
        else corner
        if mode < 2
        else prefix_token()
        if mode == 6
        else triangle()
    )
    compare(
        named(*operands(1, 4, 2, sum(queries), sum(keys), 24, 16, dtype=FP32)),
        lambda *qkv: attend(*qkv, SCALE, hidden),
        "TND",
        operator,
        atten_mask=mask,
        sparse_mode=mode or 0,
        **dict(zip(WINDOW[operator], (60, -2), strict=True)),
        prefix=prefix,
        **lengths,
    )


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_the_order_of_packed_statistics(softmax_layout, heads):
    q, k, v = operands(1, heads, 1, 7, 9, 8, dtype=FP32)
    hidden, lengths = packed([2, 5], [6, 3])
    results = compare(
        named(q, k, v),
        lambda *qkv: attend(*qkv, SCALE, hidden),
        "TND",
        softmax_layout=softmax_layout,
        **lengths,
    )
    most = scores_of(q, k, SCALE, hidden)[0].amax(-1)
    order = (
        most.T.flatten()
        if softmax_layout
        else torch.cat([block.flatten() for block in most.split([2, 5], 1)])
    )
    check(results[1], order.reshape(7, heads, 1).expand(-1, -1, 8))
    assert results[6] == heads * (2 * 6 + 5 * 3)


def test_trailing_zeros_drop_sequences():
    hidden, _ = packed([2, 3, 4], [4, 1, 2], lambda i, m, n: torch.full((m, n), i == 2))
    inputs = named(*operands(1, 2, 2, 9, 7, 8))
    compare(
        inputs,
        lambda *qkv: attend(*qkv, SCALE, hidden),
        "TND",
        actual_seq_qlen=[2, 5, 0],
        actual_seq_kvlen=[4, 5, 0],
    )


@settings(max_examples=40)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 70)), max_size=4),
    window=st.tuples(st.integers(2, 80), st.integers(0, 80)),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    width=st.integers(2, 70),
)
def test_any_packed_band(lengths, window, heads, width):
    queries, keys = zip((3, 4), *lengths, strict=True)
    hidden, ends = packed(queries, keys, lambda _, m, n: outside(m, n, *window))
    inputs = named(*operands(1, *heads, sum(queries), sum(keys), width, dtype=FP32))
    options = {
        "atten_mask": triangle(),
        "sparse_mode": 4,
        "pre_tockens": window[0],
        "next_tockens": window[1],
    }
    compare(inputs, lambda *qkv: attend(*qkv, SCALE, hidden), "TND", **options, **ends)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("shape", [(2, 4, 35, 50), (2, 4, 1, 50), (1, 4, 35, 50)])
def test_pse_is_added_before_scaling(tier, shape, dtype):
    inputs = named(
        *operands(2, 4, 2, 35, 50, 24, dtype=dtype), pse=(3 * torch.randn(shape)).to(dtype)
    )
    hidden = outside(35, 50)
    compare(
        inputs,
        lambda q, k, v, pse: attend(q, k, v, SCALE, hidden, SCALE * pse),
        "BSH",
        atten_mask=triangle(),
        sparse_mode=3,
    )


@pytest.mark.parametrize(("layout", "lengths"), [("BNSD", [1030]), ("TND", [20, 45, 7])])
def test_compressed_alibi(layout, lengths):
    longest, tokens = max(lengths), sum(lengths)
    distances = (torch.arange(longest - 1024, longest)[:, None] - torch.arange(longest)).abs()
    pse = -torch.tensor([0.5, 0.03125])[None, :, None, None] * distances
    hidden, ends = packed(lengths, lengths, lambda _, m, n: outside(m, n))
    behind = (torch.arange(tokens)[:, None] - torch.arange(tokens)).clamp(0, longest - 1)

    def reference(q, k, v, pse):
        return attend(q, k, v, SCALE, hidden, SCALE * pse[:, :, -1, longest - 1 - behind])

    inputs = named(*operands(1, 2, 1, tokens, tokens, 8, dtype=FP32), pse=pse)
    compare(
        inputs,
        reference,
        layout,
        atten_mask=triangle(),
        sparse_mode=2,
        **(ends if layout == "TND" else {}),
    )
    with pytest.raises(RuntimeError, match="a compressed pse needs .* a causal atten_mask"):
        compare(inputs, reference, layout, **(ends if layout == "TND" else {}))


@forms
@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("layout", [*LAYOUTS, "TND"])
def test_sinks(layout, dtype, operator):
    hidden, lengths = packed([9, 12], [14, 0]) if layout == "TND" else (None, {})
    inputs = named(
        *operands(1 if lengths else 2, 4, 2, 21, 14, 16, 8, dtype=dtype),
        sink=torch.tensor([-1.0, 0, 2, 6]),
    )
    compare(
        inputs,
        lambda q, k, v, sink: attend(q, k, v, SCALE, hidden, sink=sink),
        layout,
        operator,
        **lengths,
    )


@forms
def test_dropout_follows_the_generator(tier, operator):
    shape = (2, 4, 33, 45)
    factors = unpack_bits(dropout_bits(shape, 0.8, seed=5), *shape) / 0.8
    assert abs(factors.mean() - 1) < 0.02
    inputs = named(*operands(2, 4, 2, 33, 45, 16), pse=torch.randn(shape).half())
    torch.npu.manual_seed(5)
    first = compare(
        inputs,
        lambda q, k, v, pse: attend(q, k, v, SCALE, bias=SCALE * pse, factors=factors),
        "SBH",
        operator,
        keep_prob=0.8,
    )
    assert [int(n) for n in first[4:6]] == [5, 0]

    factors = (
        unpack_bits(
            dropout_bits(shape, 0.8, 5, torch.npu.default_generators[0].get_offset()), *shape
        )
        / 0.8
    )
    second = compare(
        inputs,
        lambda q, k, v, pse: attend(q, k, v, SCALE, bias=SCALE * pse, factors=factors),
        "SBH",
        operator,
        keep_prob=0.8,
    )
    assert int(second[5]) > 0
    assert not torch.equal(first[0], second[0])


def test_the_backward_pass_uses_a_given_dropout_mask():
    hidden, lengths = packed([3, 6], [5, 7])
    mask = torch.randint(256, (15,), dtype=torch.uint8)
    blocks = unpack_bits(mask, 2 * (15 + 42)).split([2 * 15, 2 * 42])
    factors = torch.stack(
        [torch.block_diag(blocks[0].view(2, 3, 5)[h], blocks[1].view(2, 6, 7)[h]) for h in range(2)]
    )
    inputs = named(*operands(1, 2, 2, 9, 12, 8, dtype=FP32))
    results = compare(
        inputs,
        lambda *qkv: attend(*qkv, SCALE, hidden, factors=2 * factors),
        "TND",
        keep_prob=0.5,
        dropout_mask=mask,
        seed=3,
        offset=4,
        **lengths,
    )
    assert results[4:6] == (3, 4)


def test_dropout_masks():
    assert dropout_bits([3, 7], 1.0, 1).tolist() == [255] * 3 + [0] * 13
    assert not dropout_bits([129], 0.0, 1).any()
    assert dropout_bits([129], 0.5, 1).shape == (32,)


@pytest.mark.parametrize("v3", [False, True])
def test_the_gradient_operator_takes_the_callers_statistics(v3):
    q, k, v = (t.double().requires_grad_() for t in operands(2, 2, 2, 11, 17, 16))
    factors = unpack_bits(dropout_bits([2, 2, 11, 17], 0.9, 7, 12), 2, 2, 11, 17) / 0.9
    out, scores, dy = (
        attend(q, k, v, SCALE, factors=factors),
        scores_of(q, k, SCALE),
        torch.randn(q.shape).half(),
    )
    # Any shift will do, as long as the two agree.
    most, total = (
        torch.ones(()).npu(),
        (scores - 1).exp().sum(-1, keepdim=True).detach().float().npu(),
    )
    operator = torch_npu.npu_fusion_attention_grad_v3 if v3 else torch_npu.npu_fusion_attention_grad
    *gradients, of_pse, of_sink = operator(
        *(t.detach().half().npu() for t in (q, k, v, dy)),
        2,
        "BNSD",
        softmax_max=most.expand(2, 2, 11, 8),
        softmax_sum=total.expand(2, 2, 11, 8),
        attention_in=out.detach().half().npu(),
        scale_value=SCALE,
        keep_prob=0.9,
        seed=torch.tensor(7) if v3 else 7,
        offset=torch.tensor(12) if v3 else 12,
    )
    for actual, expected in zip(
        gradients, torch.autograd.grad(out, [q, k, v], dy.double()), strict=True
    ):
        check(actual, expected)
    assert (of_pse, of_sink.shape, of_sink.dtype) == (None, (0,), FP32)


def test_rope_parts():
    q, k, v = operands(2, 4, 2, 5, 7, 24, 16)
    parts = named(q[..., :16], k[..., :16], v, query_rope=q[..., 16:], key_rope=k[..., 16:])
    options = {"atten_mask": outside(5, 7, from_end=False).npu(), "next_tokens": 0}

    def reference(q, k, v, q_rope, k_rope):
        joined = torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1)
        return attend(*joined, v, SCALE, options["atten_mask"].cpu())

    compare(parts, reference, operator=V2, **options)
    leaves = {name: t.npu().requires_grad_() for name, t in parts.items()}
    options |= leaves | {"head_num": 4, "input_layout": "BNSD"}
    out, most, total, *_ = V2(**options)
    saved = {"attention_in": out, "softmax_max": most, "softmax_sum": total}
    dy = torch.randn_like(out)
    dq, dk, dv, _, *of_ropes, _ = torch_npu.npu_fusion_attention_grad_v2(dy=dy, **saved, **options)
    expected = torch.autograd.grad(out, list(leaves.values()), dy)
    torch.testing.assert_close((dq, dk, dv, *of_ropes), expected, rtol=0, atol=0)


def test_the_out_forms():
    q, k, v = (t.npu() for t in operands(2, 2, 2, 5, 7, 8))
    expected = V3(q, k, v, 2, "BNSD")
    workspace = torch_npu._npu_fusion_attention_v3_get_max_workspace(q, k, v, 2, "BNSD")
    out = [
        *torch_npu._npu_fusion_attention_v3_infer_output(q, k, v, 2, "BNSD"),
        *map(torch.empty_like, (q, *expected[4:])),
    ]
    V3.out(q, k, v, 2, "BNSD", workspace=workspace, out=out)
    assert all(torch.equal(out[i], expected[i]) for i in (0, 1, 2, 4, 5))

    saved = {"attention_in": out[0], "softmax_max": out[1], "softmax_sum": out[2]}
    gradients = torch_npu._npu_fusion_attention_grad_v3_infer_output(q, k, v)
    backward = torch_npu.npu_fusion_attention_grad_v3
    backward.out(q, k, v, q, 2, "BNSD", **saved, out=gradients)
    assert all(map(torch.equal, gradients[:3], backward(q, k, v, q, 2, "BNSD", **saved)))


def test_views_are_read_in_place_or_copied_as_they_must_be(tier):
    wide = torch.randn(2, 19, 3, 2, 32).npu()
    q, k, v = (
        wide[:, :, 0, :, 1:17],
        wide[:1, :, 1, :, ::2].expand(2, -1, -1, -1),
        wide[:, :1, 2, :, :16].expand(-1, 19, -1, -1),
    )
    expected = attend(*(t.cpu().transpose(1, 2) for t in (q, k, v)), SCALE)
    check(V1(q, k, v, 2, "BSND", scale=SCALE)[0], arrange(expected, "BSND"))


def test_a_broadcast_gradient():
    inputs = operands(1, 2, 2, 20, 20, 8, dtype=FP32)
    leaves, exact = (
        [t.npu().requires_grad_() for t in inputs],
        [t.double().requires_grad_() for t in inputs],
    )
    V1(*leaves, 2, "BNSD")[0].sum().backward()
    attend(*exact).sum().backward()
    for leaf, expected in zip(leaves, exact, strict=True):
        check(leaf.grad, expected.grad)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_tensors(batch, queries, keys):
    inputs = [t.npu().requires_grad_() for t in operands(batch, 2, 2, queries, keys, 8)]
    out = V1(*inputs, 2, "BNSD")[0]
    assert out.shape == inputs[0].shape
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_the_same_inputs_give_the_same_bits(tier):
    inputs = [t.npu().requires_grad_() for t in operands(1, 2, 1, 300, 300, 64, dtype=BF16)]
    mask, before, runs = triangle().npu(), torch.get_num_threads(), []
    try:
        for threads in (1, 3, 3):
            torch.set_num_threads(threads)
            out, most, total, *_ = V1(
                *inputs, 2, "BNSD", atten_mask=mask, sparse_mode=2, scale=SCALE
            )
            runs.append([out, most, total, *torch.autograd.grad(out, inputs, out.detach())])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


def test_a_constant_pse_takes_no_memory_for_a_gradient():
    q, k, v = (t.npu().requires_grad_() for t in operands(1, 1, 1, 1000, 1000, 8))
    out = V1(q, k, v, 1, "BNSD", pse=torch.zeros(1, 1, 1, 1000).half().npu())[0]
    torch.npu.reset_peak_memory_stats()
    out.sum().backward()
    assert torch.npu.max_memory_allocated() - torch.npu.memory_allocated() < 10**6


def test_autograd_refuses_what_it_cannot_do():
    q, k, v = (t.npu().requires_grad_() for t in operands(1, 1, 1, 4, 4, 8))
    (gradient,) = torch.autograd.grad(V1(q, k, v, 1, "BNSD")[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="derivative for .* is not implemented"):
        gradient.sum().backward()
    out = V1(q, k, v, 1, "BNSD")[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@forms
def test_checkpointing_repeats_the_dropout(operator):
    inputs = [t.npu().requires_grad_() for t in operands(1, 2, 2, 9, 9, 8)]

    def block(*qkv):
        return operator(*qkv, 2, "BNSD", keep_prob=0.5)[0]

    gradients = []
    for run in (
        block,
        lambda *qkv: torch.utils.checkpoint.checkpoint(block, *qkv, use_reentrant=False),
    ):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(*inputs).sum(), inputs))
    assert all(map(torch.equal, *gradients))


def test_a_graph_replays_both_passes_with_new_dropout():
    q, k, v = (t.npu().requires_grad_() for t in operands(1, 2, 2, 9, 9, 8))

    def step():
        return torch.autograd.grad(V3(q, k, v, 2, "BNSD", keep_prob=0.5)[0].sum(), q)[0]

    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        replayed = step()
    torch.manual_seed(1)
    expected = [step(), step()]
    torch.manual_seed(1)
    for gradient in expected:
        graph.replay()
        assert torch.equal(replayed, gradient)


@forms
@pytest.mark.parametrize("layout", ["BSH", "TND"])
def test_compiled_with_symbolic_sizes(layout, operator):
    graphs, mask = [], triangle().npu()

    def block(q, k, v, **lengths):
        return (
            operator(q, k, v, 4, layout, atten_mask=mask, sparse_mode=3, keep_prob=0.7, **lengths)[
                0
            ]
            * 2
        )

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    compiled = torch.compile(block, backend=backend, dynamic=True, fullgraph=operator is V3)
    for tokens in (9, 14):
        inputs = [
            arrange(t, layout).npu().requires_grad_()
            for t in operands(1, 4, 2, tokens, tokens + 2, 24)
        ]
        ends = (
            {"actual_seq_qlen": [3, tokens], "actual_seq_kvlen": [5, tokens + 2]}
            if layout == "TND"
            else {}
        )
        lengths = {name: torch.tensor(n) if operator is V3 else n for name, n in ends.items()}
        runs = []
        for function in (block, compiled):
            torch.manual_seed(tokens)
            out = function(*inputs, **lengths)
            runs.append([out, *torch.autograd.grad(out, inputs, out.detach())])
        assert all(map(torch.equal, *runs))
    assert operator is not V3 or len(graphs) == 1


@pytest.mark.parametrize("operator", [V1, V2])
def test_a_seed_that_is_an_integer_cannot_be_traced(operator):
    with FakeTensorMode(), pytest.raises(NotImplementedError, match="cannot be traced"):
        x = torch.empty(1, 2, 4, 8, device="npu", requires_grad=True)
        operator(x, x, x, 2, "BNSD", keep_prob=0.5)


def test_compiled_autograd():
    q, k, v = (t.npu().requires_grad_() for t in operands(1, 2, 2, 9, 9, 8))
    loss = V3(q, k, v, 2, "BNSD")[0].sum()
    (expected,) = torch.autograd.grad(loss, q, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(q.grad, expected)


def test_opcheck():
    q, k, v = (t.npu().requires_grad_() for t in operands(2, 4, 2, 5, 7, 16, 8, dtype=FP32))
    more = {
        "pse": torch.randn(1, 4, 5, 7).npu().requires_grad_(),
        "sink": torch.randn(4).npu().requires_grad_(),
    }
    # Its check of the autograd registration knows no npu, and its others take no integer results.
    utilities = ["test_schema", "test_faketensor"]
    torch.library.opcheck(V3.default, (q, k, v, 4, "BNSD"), more, test_utils=utilities)
    # opcheck would also run backward through the statistics, which have no derivative.
    aot_autograd_check(
        lambda *qkv, **more: V3(*qkv, 4, "BNSD", **more)[0], (q, k, v), more, dynamic=True
    )
    torch.library.opcheck(V1.default, (q, k, v, 4, "BNSD"), more, test_utils="test_schema")
    with torch.no_grad():
        out, most, total, *_ = V1(q, k, v, 4, "BNSD")
    saved = {"attention_in": out, "softmax_max": most, "softmax_sum": total}
    for operator in (torch_npu.npu_fusion_attention_grad, torch_npu.npu_fusion_attention_grad_v3):
        torch.library.opcheck(
            operator.default, (q.detach(), k.detach(), v.detach(), out, 4, "BNSD"), saved
        )


def flat(*values):
    """With q = k = 0, the output is the mean of the visible values."""
    v = torch.tensor(values, dtype=FP16).reshape(1, 1, -1, 1).expand(-1, -1, -1, 16).npu()
    return torch.zeros_like(v[:, :, :1]), torch.zeros_like(v), v


def test_true_hides_a_key_where_pytorch_shows_it():
    mask = torch.tensor([[False, True]]).npu()
    assert V1(*flat(1, 3), 1, "BNSD", atten_mask=mask)[0].unique().tolist() == [1]
    assert torch.nn.functional.scaled_dot_product_attention(
        *flat(1, 3), mask
    ).unique().tolist() == [3]


def test_the_scale_defaults_to_one():
    q, k, v = operands(1, 2, 2, 5, 6, 16)
    check(V1(q.npu(), k.npu(), v.npu(), 2, "BNSD")[0], attend(q, k, v, 1.0))


def zeros(*shape, dtype=FP16):
    return torch.zeros(shape, dtype=dtype)


def tnd(queries, keys=(2, 5), **more):
    tokens = dict.fromkeys(["query", "key", "value"], zeros(5, 2, 8))
    return (
        tokens
        | {"input_layout": "TND", "actual_seq_qlen": queries, "actual_seq_kvlen": keys}
        | more
    )


@refusals(
    ("change", "message"),
    [
        ({"head_num": 0}, "head_num must > 0"),
        ({"head_num": 257}, "head_num must be from 1 to 256"),
        ({"head_num": 4}, "query must have 4 heads"),
        ({"query": zeros(4, 8)}, "The shapes of the input query should be 3 or 4 dimensional"),
        (
            {"query": zeros(2, 2, 4, 8, dtype=torch.float64)},
            "query must be float32, float16 or bfloat16",
        ),
        ({"query": zeros(2, 2, 4, 769)}, "must be 1 to 768 wide"),
        ({"key": zeros(2, 2, 4, 8, dtype=FP32)}, "key must be float16, but got float32"),
        ({"key": zeros(2, 3, 4, 8)}, "the number of key heads must divide head_num"),
        ({"key": zeros(2, 2, 5, 8)}, "key must have shape [2, 2, 4, 8]"),
        ({"key": None}, "key must be a tensor"),
        ({"value": zeros(1, 2, 4, 8)}, "one batch size"),
        ({"value": zeros(2, 2, 4, 9)}, "a head of value must be 1 to 8 wide"),
        ({"input_layout": "BSH"}, "query must have 3 dimensions"),
        (
            {"input_layout": "NSD"},
            "The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive)",
        ),
        ({"keep_prob": 0.0}, "The keep_prob value must be in range of (0, 1]"),
        (
            {"keep_prob": 0.5, "dropout_mask": zeros(7, dtype=torch.uint8)},
            "a bit for each of the 64 scores",
        ),
        ({"sparse_mode": 7}, "The sparse_mode value must be in range of [0,6]"),
        ({"softmax_layout": "NTD"}, "only supported softmax_layout=TND"),
        ({"softmax_layout": "TND"}, "softmax_layout=TND only supported when"),
        (
            {"atten_mask": zeros(2, 1, 1, 4).bool()},
            "atten_mask must have shape [4, 4], [1, 1, 4, 4], [2, 1, 4, 4] or",
        ),
        ({"atten_mask": zeros(4, 4)}, "atten_mask must be bool or uint8"),
        (
            {"atten_mask": zeros(4, 4).bool(), "sparse_mode": 2},
            "compressed atten_mask of shape [2048, 2048]",
        ),
        ({"atten_mask": ~triangle(), "sparse_mode": 3}, OfValues("set above its diagonal")),
        ({"atten_mask": triangle(), "sparse_mode": 6}, "of shape [3072, 2048]"),
        (
            {"atten_mask": triangle(), "sparse_mode": 4, "pre_tockens": 1, "next_tockens": -2},
            "must leave a band",
        ),
        ({"atten_mask": prefix_token(), "sparse_mode": 6}, "a prefix for each of the 2 sequences"),
        (
            {"atten_mask": prefix_token(), "sparse_mode": 6, "prefix": [0, 5]},
            "prefix[1] must be 0 to",
        ),
        (
            dict.fromkeys(["key", "value"], zeros(2, 2, 2**20 + 1, 1))
            | {"query": zeros(2, 2, 1, 1)},
            "at most 1048576 tokens",
        ),
        ({"pse": zeros(2, 1, 4, 4)}, "pse must have shape"),
        ({"sink": zeros(2)}, "sink must be float32"),
        ({"sink": zeros(3).float()}, "sink must have shape [2]"),
        ({"actual_seq_qlen": [4, 8], "actual_seq_kvlen": [4, 8]}, "need the layout TND"),
        (
            tnd([2, 3]),
            "actual_seq_qlen must hold cumulative lengths that end at the number of tokens, 5",
        ),
        (tnd([2, 5], [3, 2]), "actual_seq_kvlen must hold cumulative lengths, which never fall"),
        (tnd([-1, 5]), "cumulative"),
        (tnd([6, 0]), "cumulative"),
        (
            tnd([5]),
            "the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be empty",
        ),
        (tnd(None, None), "cannot be empty"),
        (tnd([2, 5], sparse_mode=5), "[0,5) or (5,8]"),
        (tnd([2, 5], atten_mask=zeros(5, 5).bool()), "atten_mask must have shape [3, 3]"),
        (tnd([2, 5], pse=zeros(2, 2, 3, 3)), "pse must be the last 1024 rows"),
        (tnd([2, 5], pse=zeros(2, 2, 1024, 2)), "a compressed pse must have shape [2, 2, 1024, 3]"),
        (
            tnd([2, 5], pse=zeros(2, 2, 1024, 3), sparse_mode=7),
            "pse cannot be used with sparse_mode 7",
        ),
    ],
)
def test_bad_input(change, message):
    call = dict.fromkeys(["query", "key", "value"], zeros(2, 2, 4, 8)) | {
        "head_num": 2,
        "input_layout": "BNSD",
    }
    assert_refuses("npu_fusion_attention", on_npu(call | change), message)


def attention(*more, **kwargs):
    return samples.call(*samples.qkv(), 2, "BNSD", *more, **kwargs)


def attention_with_dropout():
    return samples.call(*map(samples.trained, samples.qkv()), 2, "BNSD", keep_prob=0.6)


def attention_gradient(**kwargs):
    inputs = samples.qkv()
    out, most, total, *_ = torch_npu.npu_fusion_attention(*inputs, 2, "BNSD")
    saved = {"attention_in": out, "softmax_max": most, "softmax_sum": total}
    return samples.call(*inputs, samples.half(*out.shape), 2, "BNSD", **saved, **kwargs)


def ropes():
    return {"query_rope": samples.half(2, 2, 5, 8), "key_rope": samples.half(2, 2, 7, 8)}


def with_modes(sample, state=int):
    """A gradient reads its seed only with dropout, and its prefix only in modes 5 and 6."""
    return samples.with_variants(
        sample,
        lambda: {"keep_prob": 0.5, "seed": state(1), "offset": state(0)},
        lambda: {"sparse_mode": 5, "prefix": [1, 2], "atten_mask": zeros(2, 1, 5, 7).bool().npu()},
    )


SAMPLES = {
    "npu.npu_fusion_attention": samples.hiding(
        "run-time integers", lambda: attention_with_dropout()
    ),
    "npu.npu_fusion_attention_grad": with_modes(lambda: attention_gradient()),
    "npu.npu_fusion_attention_v2": samples.hiding(
        "run-time integers", lambda: attention_with_dropout()
    ),
    "npu.npu_fusion_attention_grad_v2": with_modes(lambda: attention_gradient(**ropes())),
    "npu.npu_fusion_attention_v3": samples.hiding(
        "statistics without a derivative", lambda: attention_with_dropout()
    ),
    "npu.npu_fusion_attention_v3.out": samples.hiding(
        "returns its out tensors",
        lambda: samples.into_out("npu.npu_fusion_attention_v3", attention),
    ),
    "npu.npu_fusion_attention_grad_v3": with_modes(lambda: attention_gradient(), torch.tensor),
    "npu.npu_fusion_attention_grad_v3.out": samples.hiding(
        "returns its out tensors",
        with_modes(
            lambda: samples.into_out("npu.npu_fusion_attention_grad_v3", attention_gradient),
            torch.tensor,
        ),
    ),
    "npu._npu_fusion_attention_v3_get_max_workspace": attention,
    "npu._npu_fusion_attention_v3_infer_output": attention,
    "npu._npu_fusion_attention_grad_v3_get_max_workspace": attention_gradient,
    "npu._npu_fusion_attention_grad_v3_infer_output": lambda: samples.call(*samples.qkv()),
    "npu._npu_dropout_gen_mask.Tensor": lambda: samples.call(samples.half(2), [4, 64], 0.5, 1, 0),
}


def sample(name, **change):
    return samples.arguments_of(f"npu.{name}", SAMPLES[f"npu.{name}"]) | on_npu(change)


@refusals(("name", "change", "message"), [
    ("npu_fusion_attention_v2", {"query_rope": zeros(2, 2, 5, 8)}, "must be given together"),
    ("npu_fusion_attention_grad_v2", {"key_rope": zeros(2, 2, 7, 4)}, "shape [2, 2, 7, 8]"),
    ("npu_fusion_attention_v3", tnd(zeros(1), None), "must be 1-dimensional and hold integers"),
    ("npu_fusion_attention_v3", tnd(torch.tensor([5]), None), OfValues("must be on CPU")),
    ("npu_fusion_attention_grad_v3", {"softmax_max": None}, "softmax_max must be a tensor"),
    ("npu_fusion_attention_grad_v3", {"softmax_sum": zeros(5).float()}, "shape [2, 2, 5, 8]"),
    ("npu_fusion_attention_grad_v3", {"keep_prob": 0.5}, "with dropout, seed must be the tensor"),
    ("_npu_dropout_gen_mask.Tensor", {"p": 2.0}, "between 0 and 1, but got 2"),
    ("_npu_dropout_gen_mask.Tensor", {"size": [2**62, 4]}, "size must be the shape of a tensor"),
])  # fmt: skip
def test_bad_input_to_the_other_operators(name, change, message):
    assert_refuses(f"npu.{name}", sample(name, **change), message)


@refusals(("name", "change", "message"), [
    ("npu_fusion_attention", {"padding_mask": zeros(2)}, "padding_mask"),
    ("npu_fusion_attention_v2", {"pse": zeros(2), "pse_type": 2}, "a pse_type other than 1"),
])  # fmt: skip
def test_what_is_not_implemented_is_named(name, change, message):
    assert_refuses(name, sample(name, **change), message, NotImplementedError)


def test_an_operand_on_the_cpu():
    name = "npu_fusion_attention"
    assert_refuses(name, sample(name) | {"key": zeros(2, 2, 7, 16)}, "on the same device")


def test_the_950_lacks_the_third_version(ascend950):
    name = "npu_fusion_attention_v3"
    assert_refuses(name, sample(name), "needs an Ascend 910B or 910_93")
