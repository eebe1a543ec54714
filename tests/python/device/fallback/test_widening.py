"""Narrow dtypes that the chip takes and PyTorch's CPU kernels refuse."""

import copy

import pytest
import torch
import torch.nn.functional as F
from releases import DTYPE_REFUSAL
from torch.testing import assert_close


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    a, b = torch.randn(3, 5).to(dtype), torch.randn(4, 5).to(dtype)
    with pytest.raises(DTYPE_REFUSAL, match="not implemented for"):
        torch.cdist(a, b)
    exact, x = a.double().requires_grad_(), a.npu().requires_grad_()
    expected, actual = (exact[:, None] - b).norm(dim=-1), torch.cdist(x, b.npu())
    (expected.sum() + actual.sum().cpu()).backward()
    assert_close(actual.cpu(), expected.to(dtype))
    assert_close(x.grad.cpu(), exact.grad.to(dtype), rtol=0, atol=0.03)


def test_a_widened_out_is_resized_and_written():
    x = torch.arange(8.0, device="npu").half().view(1, 1, 2, 2, 2)
    out = torch.empty(0, dtype=torch.float16, device="npu")
    assert torch.ops.aten.avg_pool3d.out(x, [2, 2, 2], out=out) is out
    assert (out.shape, out.dtype, out.item()) == ((1,) * 5, torch.float16, 3.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "layer", [torch.nn.LayerNorm(2), torch.nn.BatchNorm1d(2), torch.nn.Conv1d(2, 2, 1)]
)
def test_gradients_of_parameters_are_summed_in_float32(layer, dtype):
    layer = copy.deepcopy(layer).to("npu", dtype)
    layer(torch.randn(8192, 2, 2, device="npu", dtype=dtype)).sum().backward()
    assert (layer.bias.grad.dtype, layer.bias.grad.tolist()) == (dtype, [16384, 16384])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, grid: x.prod(1),
        lambda x, grid: x.prod(1, dtype=x.dtype),
        lambda x, grid: torch.prod(x, 1, out=x.new_empty(0)),
        lambda x, grid: F.nll_loss(x.view(-1, 1), x.new_zeros(x.numel()).long(), reduction="sum"),
        lambda x, grid: F.binary_cross_entropy_with_logits(8 * x, x / 2, reduction="none"),
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda x, grid: F.conv_transpose2d(x, x.transpose(0, 1)[..., :3, :3]),
        lambda x, grid: F.interpolate(x[0], 31, mode="linear"),
        lambda x, grid: F.interpolate(x[None], (5, 7, 9), mode="trilinear"),
    ],
)
def test_half_precision_is_rounded_once(function, dtype):
    x, grid = (1 + torch.randn(2, 13, 6, 17) / 8).to(dtype), torch.rand(2, 3, 5, 2).to(dtype)
    actual, exact = function(x.npu(), grid.npu()), function(x.double(), grid.double())
    assert actual.dtype == dtype
    assert_close(actual.cpu().double(), exact, rtol=torch.finfo(dtype).eps * 0.51, atol=0)


def test_an_lstm_cell_takes_float16_with_float32_weights():
    cell, x = torch.nn.LSTMCell(5, 7), torch.randn(3, 5).half()
    expected = [each.half() for each in copy.deepcopy(cell).double()(x.double())]
    assert_close(list(cell.npu()(x.npu())), expected, check_device=False)


@pytest.mark.parametrize("layer", [torch.nn.LayerNorm(3), torch.nn.BatchNorm1d(3)])
def test_float32_parameters_of_norms_get_float32_gradients(layer):
    x, dy = torch.randn(2, 4096, 3).half()
    ours, exact = copy.deepcopy(layer).npu(), copy.deepcopy(layer).double()
    inputs = x.npu().requires_grad_(), x.double().requires_grad_()
    ours(inputs[0]).backward(dy.npu())
    exact(inputs[1]).backward(dy.double())
    assert_close(inputs[0].grad.cpu(), inputs[1].grad.half())
    assert_close(ours.weight.grad.cpu(), exact.weight.grad.float(), rtol=1e-5, atol=1e-3)


def test_the_largest_difference_gets_its_gradient():
    a, b = torch.randn(2, 9, 5).half()
    exact, x = a.double().requires_grad_(), a.npu().requires_grad_()
    (exact[:, None] - b).abs().amax(-1).sum().backward()
    torch.cdist(x, b.npu(), torch.inf).sum().backward()
    assert_close(x.grad.cpu().double(), exact.grad)


def test_gradients_of_embeddings_are_summed_in_float32():
    table = torch.zeros(1, 1, dtype=torch.bfloat16, device="npu", requires_grad=True)
    F.embedding(torch.zeros(1024, dtype=torch.long, device="npu"), table).sum().backward()
    assert table.grad.item() == 1024


def test_gradients_of_repeated_elements_are_summed_in_float32():
    x = torch.tensor([3, 5], dtype=torch.bfloat16, device="npu", requires_grad=True)
    y = x.repeat_interleave(torch.tensor([1024, 2], device="npu"))
    assert (y.dtype, y[-3:].tolist()) == (x.dtype, [3, 5, 5])
    y.sum().backward()
    assert x.grad.tolist() == [1024, 2]


def test_softmax_from_half_to_float():
    x = torch.randn(5).half().npu().requires_grad_()
    y, exact = torch._softmax(x, 0, True), x.cpu().double().softmax(0)
    assert_close(y.cpu(), exact.float())
    assert_close(*(torch.autograd.grad(result[0], x) for result in (y, exact)))


def test_int32_class_targets():
    logits, target = torch.randn(4, 3), torch.tensor([2, 0, 1, 1], dtype=torch.int32)
    x = logits.npu().requires_grad_()
    loss = F.cross_entropy(x, target.npu())
    loss.backward()
    hot = torch.eye(3)[target]
    assert_close(loss.cpu(), -(logits.log_softmax(1) * hot).sum() / 4)
    assert_close(x.grad.cpu(), (logits.softmax(1) - hot) / 4)


def test_int32_indices():
    index = torch.tensor([2, 0], dtype=torch.int32, device="npu")
    hot = F.one_hot(index, 3)
    assert (hot.dtype, hot.tolist()) == (torch.int32, [[0, 0, 1], [1, 0, 0]])
    values = torch.zeros(3, dtype=torch.int32, device="npu")
    filled = values.index_fill(0, index, 7)
    assert (filled.dtype, filled.tolist()) == (torch.int32, [7, 0, 7])


def test_other_refusals_stand():
    x = torch.ones(2, 2, device="npu")
    with pytest.raises(RuntimeError, match="same dtype"):
        x.to("npu", torch.float64) @ x
    with pytest.raises(RuntimeError, match="same dtype"):
        x.int() @ x.long()
    with pytest.raises(DTYPE_REFUSAL, match="not implemented for 'Int'"):
        x.int().softmax(0)
    with pytest.raises(IndexError, match="Target 5 is out of bounds"):
        F.nll_loss(x, torch.tensor([0, 5], dtype=torch.int32, device="npu"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kernels_that_refuse_half_precision_by_a_check_of_their_own(dtype):
    x = torch.tensor([[2, 0], [1, -4]], dtype=dtype, device="npu")
    assert torch.linalg.inv(x).tolist() == [[0.5, 0], [0.125, -0.25]]
    assert_close(torch.linalg.slogdet(x).logabsdet.cpu(), torch.tensor(8.0).log().to(dtype))
    assert torch._add_relu(x, x).tolist() == [[4, 0], [2, 0]]


def test_float32_hides_no_error_of_half_precision():
    x = torch.ones(2, 2, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="without overflow"):
        x.fill_(1e10)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.view(4)[1:].add_(x.view(4)[:3])
    with pytest.raises(RuntimeError, match="Found dtype Int"):
        F.binary_cross_entropy(x.float(), x.int())


def test_an_update_that_fails_half_way_is_not_repeated():
    x, index = torch.zeros(3), torch.tensor([0, 7], dtype=torch.int32)
    ours = x.npu()
    for target in (x, ours):
        with pytest.raises(IndexError):
            target.index_add_(0, index.to(target.device), target.new_ones(2))
    assert ours.tolist() == x.tolist() == [1, 0, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_histc_counts_integers_in_their_dtype(dtype):
    experts = torch.tensor([0, 3, 3, 1, 3, 9], dtype=dtype, device="npu")
    counts = torch.histc(experts, bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (dtype, [1, 1, 0, 3])
    out = experts.new_empty(0)
    assert torch.histc(experts, 2, out=out) is out
    assert out.tolist() == [5, 1]
