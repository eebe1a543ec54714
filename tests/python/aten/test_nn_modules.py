"""Operators that the fallback alone would not serve, against the CPU or a definition."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def results_and_gradients(module, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = tree_leaves(module(*inputs))
    sum(result.square().sum() for result in results).backward()
    return [*results, *(x.grad for x in inputs), *(p.grad for p in module.parameters())]


def assert_matches_float64(module, *inputs):
    actual = results_and_gradients(copy.deepcopy(module).npu(1), *(x.npu(1) for x in inputs))
    expected = results_and_gradients(module.double(), *(x.double() for x in inputs))
    assert {t.device for t in actual} == {torch.device("npu:1")}
    assert_close([t.cpu().double() for t in actual], expected, rtol=1e-4, atol=1e-4)


def operators_run_by(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(3, 5, 3, stride=2), (2, 3, 11)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, padding="same"), (2, 4, 7, 5)),
        (lambda: nn.ConvTranspose3d(2, 3, 2, bias=False), (1, 2, 3, 4, 5)),
        (lambda: nn.LSTM(5, 7), (4, 3, 5)),
        (lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True), (4, 3, 5)),
        (lambda: nn.LSTM(5, 7, 2, bias=False), (4, 5)),
        (lambda: nn.LSTM(5, 7, proj_size=3), (4, 3, 5)),
        (lambda: nn.GRU(5, 7, 2, bidirectional=True), (4, 3, 5)),
        (lambda: nn.RNN(5, 7), (4, 3, 5)),
        (lambda: nn.LSTMCell(5, 7), (3, 5)),
        (lambda: nn.GRUCell(5, 7, bias=False), (3, 5)),
        (lambda: nn.BatchNorm2d(3), (2, 3, 4, 5)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0), (5, 3, 8)),
    ],
)
def test_layers_forward_and_backward(make, shape):
    assert_matches_float64(make(), torch.randn(shape))


def test_the_fused_lstm_backward_is_the_forwards_gradient():
    gates, cx, bias = (
        torch.randn(s, device="npu", requires_grad=True) for s in [(3, 8), (3, 2), 8]
    )
    hy, cy, workspace = torch.ops.aten._thnn_fused_lstm_cell(gates, gates.detach(), cx, bias)
    incoming = torch.randn(2, 3, 2, device="npu").unbind()
    actual = torch.ops.aten._thnn_fused_lstm_cell_backward_impl(*incoming, cx, cy, workspace, True)
    assert_close(actual, torch.autograd.grad([hy, cy], [gates, cx, bias], incoming))


def test_an_lstm_with_a_wrong_weight_is_refused():
    lstm = nn.LSTM(3, 4).npu()
    lstm.weight_hh_l0 = nn.Parameter(torch.ones(16, 2, device="npu"))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        lstm(torch.ones(5, 2, 3, device="npu"))


def test_convolution_has_the_strides_that_fake_tensors_predict():
    def convolve():
        x = torch.ones(2, 6, 6, 4, device="npu").permute(0, 3, 1, 2)
        return F.conv2d(x, torch.ones(3, 4, 3, 3, device="npu"))

    with FakeTensorMode():
        predicted = convolve().stride()
    assert convolve().stride() == predicted


def test_attention_takes_a_fused_kernel():
    q, k, v = (torch.randn(2, 3, 9, 8, device="npu", requires_grad=True) for _ in range(3))
    wide_q, wide_k, wide_v = (each.cpu().double() for each in (q, k, v))
    scores = (wide_q @ wide_k.mT / 8**0.5).masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
    expected = (scores.softmax(-1) @ wide_v).float().npu()
    actual = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), [q, k, v]) for y in (actual, expected)))
    assert "aten::bmm" not in operators_run_by(lambda: F.scaled_dot_product_attention(q, k, v))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_in_inference_takes_its_nested_path():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.npu()(x.npu(), src_key_padding_mask=padding.npu())
    assert actual.is_npu
    assert_close(actual.cpu(), expected)


def test_sparse_gradients():
    embedding = nn.Embedding(5, 2, sparse=True).npu(1)
    before = embedding.weight.detach().clone()
    for _ in range(2):
        embedding(torch.tensor([1, 3, 1], device="npu:1")).sum().backward()
    gradient = embedding.weight.grad
    assert (gradient.layout, gradient.device) == (torch.sparse_coo, before.device)
    assert gradient.cpu().npu().to_dense()[:, 0].tolist() == [0, 4, 0, 2, 0]
    torch.optim.SGD(embedding.parameters(), lr=1).step()
    assert_close(embedding.weight.detach(), before - gradient.to_dense())


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_compressed_layouts_are_refused():
    with pytest.raises(NotImplementedError, match="SparseCsr"):
        torch.eye(2, device="npu").to_sparse_csr()


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_tensors_keep_their_scale():
    q = torch.quantize_per_tensor(torch.tensor([1.0, -2.5], device="npu"), 0.5, 1, torch.qint8)
    assert (q.device.type, q.q_scale(), q.int_repr().tolist()) == ("npu", 0.5, [3, -4])
    assert q.cpu().dequantize().tolist() == q.dequantize().tolist() == [1, -2.5]


def test_dropout_draws_from_the_device_generator():
    x = torch.ones(4000, device="npu", requires_grad=True)
    cpu_state = torch.get_rng_state()
    first = F.dropout(x, 0.75)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert first.unique().tolist() == [0, 4]
    assert 900 < first.count_nonzero() < 1100
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(F.dropout(x, 0.75), first)
    torch.npu.manual_seed(0)
    assert torch.equal(F.dropout(x, 0.75), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant):
    x = torch.ones(100, device="npu:1", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("mode", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD])
def test_optimisers(optimiser, mode):
    def train(model, x, **mode):
        steps = optimiser(model.parameters(), lr=0.01, weight_decay=0.1, **mode)
        for _ in range(3):
            steps.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            steps.step()
        return [p.detach().cpu().float() for p in model.parameters()]

    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(6))), torch.randn(4, 3)
    actual = train(copy.deepcopy(model).npu(), x.npu(), **mode)
    assert_close(actual, train(model.double(), x.double()))


def test_foreach_writes_are_seen_by_autograd():
    x = torch.ones(2, device="npu", requires_grad=True)
    y = x.exp()
    torch._foreach_add_([y.detach()], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_compiled_model_has_the_same_gradients():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.LayerNorm(12)).npu()
    x = torch.randn(2, 2, 4, 4, device="npu")
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    assert_close(results_and_gradients(compiled, x), results_and_gradients(model, x))
