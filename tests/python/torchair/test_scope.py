"""`torchair.scope` and `torchair.ops`."""

import pytest
import torch
import torchair
from blocks import randn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close


def test_scopes_label_their_nodes_and_waits_yield_their_tensor(compiler):
    event = torchair.ops.npu_create_tagged_event("labels")

    def function(x):
        first = x.sin()
        torchair.ops.npu_tagged_event_record(event)
        with torchair.scope.npu_stream_switch("outer"):
            torchair.ops.npu_tagged_event_wait(event)
            torchair.ops.wait([first, torchair.ops.record()])
            with torchair.scope.npu_stream_switch("inner"):
                y = torchair.scope.npu_wait_tensor(x, first).cos()
            with torchair.scope.super_kernel("k"), torch.npu.npugraph_ex.scope.limit_core_num(1, 2):
                y = y.tanh()
        return y + first

    x = randn(3)
    assert_close(compiler(function)(x), x.cos().tanh() + x.sin())
    labels = {node.name: node.meta["stream_label"] for node in compiler.graphs[0].nodes}
    assert [labels[name] for name in ("sin", "cos", "tanh", "add")] == [
        None,
        "inner",
        "outer",
        None,
    ]
    with pytest.raises(NotImplementedError, match="npu_wait_tensor"):
        function(x)
    with pytest.raises(ValueError, match="already in use"):
        torchair.ops.npu_create_tagged_event("labels")


def test_training_through_scopes(compiler):
    def function(x):
        with torchair.scope.npu_stream_switch("side"):
            return torchair.scope.npu_wait_tensor(x.sin(), x * 2).sum()

    x = randn(3).requires_grad_()
    compiler(function)(x).backward()
    assert_close(x.grad, x.cos())


def test_an_unpaired_scope_is_refused(compiler):
    def function(x):
        torch.ops.air.scope_enter(["_user_stream_label"], ["side"])
        return x + 1

    with pytest.raises(BackendCompilerFailed, match="must be called in pairs"):
        compiler(function)(randn(2))


def test_npu_print_prints_at_every_run(compiler, capsys):
    def function(x):
        torchair.ops.npu_print("x:", x + 1, 2.5, summarize_size=1)
        return x * 2

    compiled = compiler(function)
    for start in (0, 10):
        compiled(torch.arange(start, start + 4.0).npu())
    assert capsys.readouterr().out == "x: [1 ... 4] 2.5\nx: [11 ... 14] 2.5\n"
