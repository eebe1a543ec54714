"""Users' passes and patterns, and the removal of copies."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_npu
import torchair
from blocks import randn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torchair.patterns import pattern_pass_manager

from foothill._torchair.passes import patterns

aten = torch.ops.aten


def test_custom_passes_run_in_order_and_their_edits_count(compiler):
    def negate(module, example_inputs, config):
        assert config is compiler.config
        assert example_inputs[0].shape == (6,)
        assert module.graph.find_nodes(op="call_function", target=aten.view.default)
        module.graph.find_nodes(op="call_function", target=aten.sin.default)[
            0
        ].target = aten.neg.default

    compiler.config.post_grad_custom_pre_pass = negate
    x = randn(6)
    assert_close(compiler(lambda x: x.sin().view(2, 3))(x), -x.view(2, 3))
    assert compiler.operators() == ["neg", "reshape"]


def test_custom_decompositions(compiler):
    x, table = randn(3), {aten.silu.default: lambda x: x * x.sigmoid()}
    assert_close(compiler(lambda x: F.silu(x), custom_decompositions=table)(x), F.silu(x))
    assert compiler.operators() == ["sigmoid", "mul"]


@pytest.mark.parametrize("inner", [torchair.get_compiler(), torch.npu.npugraph_ex.compile_fx])
def test_a_backend_of_ones_own(inner):
    backend = aot_autograd(fw_compiler=lambda gm, inputs: make_boxed_func(inner(gm, inputs)))
    x = randn(3)
    assert_close(torch.compile(lambda x: x.cos(), backend=backend)(x), x.cos())


def test_register_replacement(compiler, monkeypatch):
    monkeypatch.setattr(
        patterns.pattern_manager(), "pass_dict", type(patterns._MANAGER)().pass_dict
    )

    def search(x1, x2, gamma):
        total = x1 + x2
        return torch_npu.npu_rms_norm(total, gamma)[0].transpose(0, 1), total

    def replace(x1, x2, gamma):
        y, _, total = torch_npu.npu_add_rms_norm(x1, x2, gamma)
        return y.transpose(0, 1), total

    def split_over_streams(x1, x2, gamma):
        with torchair.scope.npu_stream_switch("side"):
            total = x1 + x2
        return torch_npu.npu_rms_norm(total, gamma)[0].transpose(0, 1), total

    torchair.register_replacement(
        search,
        replace,
        (randn(2, 4), randn(2, 4), randn(4)),
        extra_check=lambda match: match.kwargs["gamma"].meta["val"].numel() > 4,
    )
    for function, width, fuses in [
        (search, 8, True),
        (search, 3, False),
        (split_over_streams, 8, False),
    ]:
        inputs = randn(5, width), randn(5, width), randn(width)
        assert_close(compiler(function)(*inputs), function(*inputs))
        assert ("npu_add_rms_norm" in compiler.operators()) == fuses
    assert pattern_pass_manager._pattern_manager() is patterns.pattern_manager()


def test_needless_copies_go_and_outputs_stay_apart(compiler):
    def function(x):
        y = x.sin()
        return y, y.clone(), x.clone(), F.dropout(x.cos(), training=False).clone() + 1

    x = randn(4)
    results = compiler(function)(x)
    assert_close(results, function(x))
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5
    assert compiler.operators().count("clone") == 2


def write_token(cache, token, at):
    cache.index_copy_(1, at, token)
    cache[0, 3:5] = 7
    return cache.sum(1)


def read_the_old_value(cache, token, at):
    new = cache.index_copy(1, at, token)
    change = new - cache
    cache.copy_(new)
    return change


def shift(cache, token, at):
    cache[1:] = cache[:-1].clone()
    cache.add_(cache[:1].clone())
    return cache * 1


def add_own_row(cache, token, at):
    cache.copy_(cache + cache[:1])
    return token * 1


def swap(cache, token, at):
    old = token.clone()
    token.copy_(cache[:, :1])
    cache[:, :1] = old
    return at + 1


@pytest.mark.parametrize("function", [write_token, read_the_old_value, shift, add_own_row, swap])
def test_writes_to_inputs(compiler, function):
    inputs = randn(3, 6, 4), randn(3, 1, 4), torch.tensor([2]).npu()
    twins = copy.deepcopy(inputs)
    assert_close(compiler(function)(*twins), function(*inputs))
    assert_close(twins, inputs)
    if function is write_token:
        assert "index_copy_" in compiler.operators()
        assert "select_scatter" not in compiler.operators()
