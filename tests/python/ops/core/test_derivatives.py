"""What autograd does where an operator has no derivative, or only a first one."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from releases import needs
from samples import half, int32, single, trained
from torch.testing import assert_close


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="npu", fullgraph=True)


both_modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


def added_norm(x):
    return torch_npu.npu_add_rms_norm(x, x, x.new_ones(16))[0]


@both_modes
def test_only_a_backward_pass_that_needs_a_missing_derivative_raises(mode):
    x = trained(single(4, 16))
    run = mode(lambda x: (added_norm(x), x.square()))
    normalized, squares = run(x)
    assert_close(normalized, F.rms_norm(x, (16,), eps=1e-6))
    squares.sum().backward()
    assert_close(x.grad, 2 * x)
    with pytest.raises(NotImplementedError, match="npu_add_rms_norm has no derivative"):
        sum(run(x)).sum().backward()


def test_a_missing_derivative_compiles_for_every_size():
    run = torch.compile(lambda x: added_norm(x.sin()) + x, backend="npu", dynamic=True)
    for rows in (3, 5):
        with pytest.raises(NotImplementedError, match="npu_add_rms_norm"):
            run(trained(single(rows, 16))).sum().backward()


def test_layers_after_an_operator_without_a_derivative_can_be_trained():
    x, weight = trained(single(4, 16)), trained(single(16))
    y = added_norm(x)
    assert_close(torch.autograd.grad((y * weight).sum(), weight)[0], y.sum(0))


@both_modes
@pytest.mark.parametrize("through", ["view", "base"])
def test_backward_through_an_overwritten_cache_raises(mode, through):
    def write_and_read(caches, rows):
        view = caches[1]
        torch_npu.npu_scatter_nd_update_(view, int32([2]), rows)
        return (view if through == "view" else caches).sum() + rows.sum()

    caches, rows = single(2, 4, 8), trained(single(1, 8))
    loss = mode(write_and_read)(caches, rows)
    assert_close(caches[1, 2], rows[0])
    with pytest.raises(NotImplementedError, match="npu_scatter_nd_update_ has no derivative"):
        loss.backward()


def test_caches_that_were_unbound_can_be_written_in_turn_without_no_grad():
    keys, values = single(2, 4, 8)
    rows = trained(single(1, 8))
    for cache in (keys, values, keys):
        torch_npu.npu_scatter_nd_update_(cache, int32([2]), rows)
    assert_close((keys + values)[2], 2 * rows[0])
    with pytest.raises(NotImplementedError, match="npu_scatter_nd_update_ has no derivative"):
        (values.sum() + rows.sum()).backward()


@both_modes
def test_parts_of_a_split_can_be_overwritten_and_the_others_still_be_read(mode):
    def attend(x, table):
        query, key, value = (x * 2).split(1, dim=2)
        torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)
        return query * key + value

    x, table = trained(half(1, 3, 3, 64)), half(1, 3, 1, 64)
    y = mode(attend)(x, table)
    assert_close(y, attend(x.detach(), table))
    with pytest.raises(NotImplementedError, match="npu_apply_rotary_pos_emb has no derivative"):
        y.sum().backward()


def test_no_view_from_before_a_write_gives_a_gradient_as_if_there_were_none():
    query, key = (trained(half(1, 3, 128)) * 2).split(64, dim=2)
    table = half(1, 3, 1, 64)
    torch_npu.npu_apply_rotary_pos_emb(query[:, :, None], key[:, :, None], table, table)
    with pytest.raises(NotImplementedError, match="npu_apply_rotary_pos_emb has no derivative"):
        query.sum().backward()


def test_an_overwritten_leaf_stays_a_leaf_and_refuses_its_gradient():
    query, key, table = trained(half(1, 3, 2, 64)), half(1, 3, 1, 64), half(1, 3, 1, 64)
    torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)
    assert query.is_leaf
    with pytest.raises(NotImplementedError, match="npu_apply_rotary_pos_emb has no derivative"):
        query.sum().backward()


def test_an_optimiser_step_leaves_a_parameter_trainable_unless_it_is_to_be_differentiated():
    parameter = trained(single(8))

    def step(grad):
        out = parameter, single(8), single(8)
        torch_npu.npu_apply_adam_w(1, 1, 0.1, 0, 0.9, 0.99, 1e-8, grad, None, False, False, out=out)
        parameter.sum().backward()

    step(single(8))
    assert parameter.grad.tolist() == [1] * 8
    with pytest.raises(NotImplementedError, match="npu_apply_adam_w has no derivative"):
        step(trained(single(8)))


@both_modes
@pytest.mark.parametrize(
    ("name", "argument", "function"),
    [
        ("npu_softmax_cross_entropy_with_logits", "labels", lambda op, x, y: op(x, y.expand(4, 8))),
        ("npu_cross_entropy_loss", "weight", lambda op, x, y: op(x, x[:, 0].long(), y, "sum")),
        ("npu_moe_gating_top_k", "bias", lambda op, x, y: op(x, 2, bias=y)),
    ],
)
def test_an_argument_that_upstream_does_not_differentiate_is_refused(
    mode, name, argument, function
):
    operator = getattr(torch_npu, name)
    run = mode(lambda x, y: function(operator, x, y))
    with pytest.raises(RuntimeError, match=f"{name}: not differentiable .* argument '{argument}"):
        run(single(4, 8), trained(single(8)))
    with torch.no_grad():
        run(single(4, 8), trained(single(8)))


def penalty_gradients(function, inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    loss = function(*inputs).sin().sum()
    firsts = torch.autograd.grad(loss, inputs, create_graph=True)
    return torch.autograd.grad(loss + sum(first.square().sum() for first in firsts), inputs)


def rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


@pytest.mark.parametrize(
    ("ours", "definition", "shapes"),
    [
        (torch_npu.npu_rotary_mul, rotated, [(2, 3, 8), (2, 1, 8), (2, 1, 8)]),
        (torch_npu.npu_linear, F.linear, [(3, 5), (7, 5), (7,)]),
        (torch_npu.npu_mish, F.mish, [(3, 5)]),
        (lambda x: torch_npu.npu_dtype_cast(x, torch.float32), torch.clone, [(3, 5)]),
        (
            lambda x, y, gamma, beta: torch_npu.npu_add_layer_norm(x, y, gamma, beta)[0],
            lambda x, y, gamma, beta: F.layer_norm(x + y, (7,), gamma, beta),
            [(3, 7), (3, 7), (7,), (7,)],
        ),
        (
            lambda x: torch_npu.npu_cross_entropy_loss(x, torch.tensor([4, 0, 4]).npu())[0],
            lambda x: F.cross_entropy(x, torch.tensor([4, 0, 4])),
            [(3, 5)],
        ),
        (
            lambda x: torch_npu.npu_scaled_masked_softmax(x, torch.eye(32).bool().npu(), 3),
            lambda x: (3 * x).masked_fill(torch.eye(32).bool(), -10000).softmax(-1),
            [(1, 1, 32, 32)],
        ),
        (
            lambda x, weight, bias: torch_npu.npu_group_norm_swish(x, 2, weight, bias)[0],
            lambda x, weight, bias: F.silu(F.group_norm(x, 2, weight, bias)),
            [(2, 6, 5), (6,), (6,)],
        ),
    ],
)
def test_a_second_derivative_that_is_given_is_right(ours, definition, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    actual = penalty_gradients(ours, [x.npu() for x in inputs])
    expected = penalty_gradients(definition, [x.double() for x in inputs])
    assert_close([x.cpu().double() for x in actual], list(expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("npu_rms_norm", lambda x: torch_npu.npu_rms_norm(x, x[0, 0, 0].detach())[0]),
        ("npu_geglu", lambda x: torch_npu.npu_geglu(x)[0]),
        ("scaled_dot_product", lambda x: F.scaled_dot_product_attention(x, x, x)),
    ],
)
def test_a_gradient_penalty_raises_where_there_is_no_second_derivative(name, function):
    with pytest.raises(RuntimeError, match=name):
        penalty_gradients(function, [single(1, 2, 16, 16)])


@pytest.mark.parametrize(
    "mode",
    [
        lambda f: f,
        pytest.param(compiled, marks=needs("2.10", "a graph that saves a copy, not its source")),
    ],
    ids=["eager", "compiled"],
)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch_npu.npu_cross_entropy_loss(x[0, 0], x.new_ones(32, dtype=torch.long))[0],
        lambda x: torch_npu.npu_scaled_masked_softmax(x, x < 0, 3),
    ],
    ids=["cross_entropy", "masked_softmax"],
)
def test_an_input_that_upstream_does_not_save_may_be_overwritten(mode, function):
    x = trained(single(1, 1, 32, 32))
    expected = torch.autograd.grad(function(x).square().sum(), x)
    scores = x.clone()
    loss = mode(function)(scores).square().sum()
    scores.detach().zero_()
    assert_close(torch.autograd.grad(loss, x), expected)


def test_a_second_derivative_by_torch_func_raises_too():
    first = torch.func.grad(lambda x: torch_npu.npu_swiglu(x).sin().sum())
    with pytest.raises(NotImplementedError, match="npu_swiglu"):
        torch.func.grad(lambda x: (first(x) + x).sum())(single(2, 16))


def test_forward_mode_through_fused_attention_raises():
    x = single(1, 2, 16, 16)
    with pytest.raises(NotImplementedError), torch.autograd.forward_ad.dual_level():
        F.scaled_dot_product_attention(torch.autograd.forward_ad.make_dual(x, x), x, x)


def test_backward_through_the_statistics_of_fused_attention_raises():
    x = trained(half(1, 2, 16, 16))
    out, largest, *_ = torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")
    with pytest.raises(NotImplementedError, match=r"npu_fusion_attention .* softmax_max"):
        (out.sum() + largest.sum()).backward()


def permuted(tokens, flags):
    return torch_npu.npu_moe_token_permute_with_routing_map(tokens, flags, num_out_tokens=4)[0]


@both_modes
@pytest.mark.parametrize(
    ("function", "good", "bad", "argument"),
    [
        (permuted, [[1, 1, 0], [0, 1, 1]], [[1, 1, 1], [0, 0, 1]], "routing_map"),
        (
            lambda x, target: torch_npu.npu_cross_entropy_loss(x, target.long())[0],
            [0, 15],
            [0, -100],
            "target",
        ),
    ],
)
def test_training_checks_the_values_of_indices(mode, function, good, bad, argument, checks):
    run, x = mode(function), trained(single(2, 16))
    run(x, int32(*good).to(torch.int8)).sum().backward()
    with pytest.raises(RuntimeError, match=argument):
        run(x, int32(*bad).to(torch.int8))


def test_a_compiled_function_may_overwrite_what_it_passed_to_a_composed_operator():
    def function(x):
        y = x * 2
        largest = torch_npu.npu_max(y, 1)[0]
        return largest + y.neg_().sum(1)

    x = trained(single(3, 5))
    gradients = [torch.autograd.grad(run(x).sum(), x) for run in (function, compiled(function))]
    assert_close(*gradients)


def test_a_replayed_training_step_checks_the_values_of_indices():
    x, flags = trained(single(2, 16)), torch.tensor([[1, 1, 0], [0, 1, 1]]).bool().npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        (found,) = torch.autograd.grad(permuted(x, flags).square().sum(), x)
    x.detach().add_(1)
    graph.replay()
    assert_close(found, 4 * x)
    flags[0] = True
    with pytest.raises(RuntimeError, match="routing_map"):
        graph.replay()
        torch.npu.synchronize()
