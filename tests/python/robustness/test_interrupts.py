"""Ctrl-C raises KeyboardInterrupt, and the process goes on working."""

import gc
import random
import signal
import threading

import asc
import pytest
import torch
import torch.nn.functional as F
import torch_npu


@pytest.fixture
def ctrl_c_soon():
    """Starts a timer whose signal has the handler of Ctrl-C."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda: signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-2))
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture(autouse=True)
def _no_finalisers():
    """Python drops an interrupt that lands in the finaliser of another test's garbage."""
    gc.collect()


def test_a_loop_of_operators(ctrl_c_soon):
    x = torch.randn(64, 256).half().npu().requires_grad_()
    codes = torch.randint(-9, 9, (256, 256), dtype=torch.int8).npu()
    weight = torch_npu.npu_format_cast(codes, torch_npu.Format.FRACTAL_NZ)
    weight_scale = torch.full((256,), 0.01).npu()

    def step():
        weight.copy_(codes)
        rows, scale = torch_npu.npu_dynamic_quant(x.detach())
        hidden = torch_npu.npu_quant_matmul_gelu(rows, weight, scale, weight_scale)
        q = torch_npu.npu_rms_norm(x + hidden, hidden[0])[0].view(1, 4, 64, 64)
        return torch.autograd.grad(F.scaled_dot_product_attention(q, q, q).sum(), x)[0].cpu()

    expected = step()
    allocated = torch.npu.memory_allocated()
    for _ in range(20):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c_soon()
            for _ in range(100_000):
                step()
        assert torch.equal(step(), expected)
    gc.collect()
    assert torch.npu.memory_allocated() == allocated


def test_a_capture():
    x, stream, graph = torch.ones(3).npu(), torch.npu.current_stream(), torch.npu.NPUGraph()
    with pytest.raises(KeyboardInterrupt), torch.npu.graph(graph):
        x += 1
        raise KeyboardInterrupt
    assert torch.npu.current_stream() == stream
    assert x.tolist() == [1, 1, 1]
    with torch.npu.graph(graph):
        x *= 5
    graph.replay()
    assert x.tolist() == [5, 5, 5]


@pytest.mark.parametrize("barriers", [False, True])
def test_a_long_kernel(barriers, ctrl_c_soon):
    @asc.jit
    def count(x, times):
        tensor, me = asc.GlobalTensor(), 8 * asc.get_block_idx()
        tensor.set_global_buffer(x)
        for i in range(times):
            if (i, me) == (3, 0):
                ctrl_c_soon()
            tensor.set_value(me, tensor.get_value(me) + 1)
            if barriers:
                asc.sync_all()

    x, threads = torch.zeros(5, 8, dtype=torch.int64).npu(), threading.active_count()
    for _ in range(10):
        with pytest.raises(KeyboardInterrupt):
            count[5](x, 1_000_000)
        assert threading.active_count() == threads
        count[5](x.zero_(), 3)
        assert x[:, 0].tolist() == [3] * 5
