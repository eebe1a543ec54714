import itertools

import numpy as np
import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients, every_float
from hypothesis import given
from hypothesis import strategies as st
from low_precision import BF16, FP16, FP32, INT8, INT32, UINT8, call, ones
from samples import half, single, trained
from torch.nn import functional

no_bfloat16 = pytest.mark.parametrize("dtype", [FP32, FP16], ids=str)


@every_float
@pytest.mark.parametrize("biased", [False, True])
def test_linear(dtype, biased):
    inputs = [torch.randn(shape).to(dtype) for shape in [(5, 37), (19, 37), (19,)][: 2 + biased]]
    check_with_gradients(
        torch_npu.npu_linear, lambda x, w, b=0: (x[:, None] * w).sum(2) + b, *inputs, atol=1e-4
    )


@no_bfloat16
def test_batch_matmul(dtype):
    check_with_gradients(
        lambda a, b: torch_npu.npu_bmmV2(a, b, []),
        lambda a, b: (a[..., None] * b[:, None]).sum(2),
        torch.randn(3, 5, 7).to(dtype),
        torch.randn(3, 7, 2).to(dtype),
        atol=1e-4,
    )


@pytest.mark.parametrize("axes", [2, 3])
def test_convolution(axes):
    settings = [2, 1, 1][:axes], [1, 0, 2][:axes], [1, 2, 1][:axes], 2
    check_with_gradients(
        lambda *tensors: getattr(torch_npu, f"npu_conv{axes}d")(*tensors, *settings),
        lambda *tensors: getattr(functional, f"conv{axes}d")(*tensors, *settings),
        torch.randn(2, 4, *[5] * axes),
        torch.randn(6, 2, *[2] * axes),
        torch.randn(6),
        atol=1e-4,
    )


@no_bfloat16
@pytest.mark.parametrize(
    ("operator", "definition"),
    [
        (torch_npu.npu_silu, lambda x: x / (1 + (-x).exp())),
        (lambda x: torch_npu.npu_silu_(x.clone()), lambda x: x / (1 + (-x).exp())),
        (torch_npu.npu_mish, lambda x: x * x.exp().log1p().tanh()),
    ],
)
def test_activations(dtype, operator, definition):
    check_with_gradients(operator, definition, (3 * torch.randn(37, 3)).to(dtype).T)


@every_float
def test_layer_norm(dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(2, 3, 7), (3, 7), (3, 7)])
    centred = x.double() - x.double().mean((1, 2), keepdim=True)
    plain = centred / (centred.square().mean((1, 2), keepdim=True) + 0.1).sqrt()
    assert_rounds(call(torch_npu.npu_layer_norm_eval, x, [3, 7], eps=0.1), plain)
    scaled = call(torch_npu.npu_layer_norm_eval, x, [3, 7], weight, bias, 0.1)
    assert_rounds(scaled, plain * weight + bias)


X = np.arange(24, dtype=np.int32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("transpose", ([2, 0, -2],), X.transpose(2, 0, 1)),
        ("transpose", ([0, 1, 2],), X),
        ("reshape", ([4, 6],), X.reshape(4, 6)),
        ("confusion_transpose", ([2, 0, 1], [8, 3], True), X.transpose(2, 0, 1).reshape(8, 3)),
        ("confusion_transpose", ([1, 0], [8, 3], False), X.reshape(8, 3).T),
        ("broadcast", ([5, 2, 3, 4],), np.stack([X] * 5)),
        ("pad", ([1, 0, 2, 3, 4],), np.pad(X, [(1, 0), (2, 3), (4, 0)])),
        ("slice", ([1, 0, 1], [1, 2, 3]), X[1:, :2, 1:]),
        ("sort_v2", (1, True), X[:, ::-1]),
    ],
)
def test_rearrangements_give_dense_copies(name, arguments, expected):
    x = torch.tensor(X).npu()
    result = getattr(torch_npu, f"npu_{name}")(x, *arguments)
    x.zero_()
    assert result.is_contiguous() and result.dtype == INT32
    assert result.tolist() == expected.tolist()


positions = st.none() | st.integers(-6, 6)
slices = st.builds(slice, positions, positions, st.sampled_from([1, 2, -1, -3, 2**62]))


@given(st.lists(slices | st.integers(-2, 1), max_size=3), st.integers(0, 3), st.integers(0, 5))
def test_indexing_is_numpys(index, new_axis, ellipsis):
    index.insert(new_axis, None)
    if ellipsis <= len(index):
        index.insert(ellipsis, ...)
    spans = [i if isinstance(i, slice) else slice(i if type(i) is int else 0, 0, 1) for i in index]

    def mask(flags):
        return sum(flag << bit for bit, flag in enumerate(flags))

    result = torch_npu.npu_indexing(
        torch.tensor(X).npu(),
        [span.start or 0 for span in spans],
        [span.stop or 0 for span in spans],
        [span.step for span in spans],
        mask(span.start is None for span in spans),
        mask(span.stop is None for span in spans),
        mask(i is ... for i in index),
        mask(i is None for i in index),
        mask(type(i) is int for i in index),
    )
    np.testing.assert_array_equal(result.cpu().numpy(), X[tuple(index)], strict=True)


@pytest.mark.parametrize(("name", "best"), [("npu_max", max), ("npu_min", min)])
def test_extremes(name, best):
    x = torch.randn(3, 7).npu().requires_grad_()
    values, indices = getattr(torch_npu, name)(x, -1, True)
    places = [row.index(best(row)) for row in x.tolist()]
    assert indices.dtype == INT32 and indices.tolist() == [[place] for place in places]
    assert values.tolist() == [[best(row)] for row in x.tolist()]
    values.sum().backward()
    assert x.grad.tolist() == [[i == place for i in range(7)] for place in places]


@pytest.mark.parametrize("first", [True, False])
def test_the_gradient_of_confusion_transpose(first):
    check_with_gradients(
        lambda x: torch_npu.npu_confusion_transpose(x, [1, 0], [5, 6], first),
        lambda x: x.T.reshape(5, 6) if first else x.reshape(5, 6).T,
        torch.randn(3, 10),
    )


def test_one_hot():
    result = call(torch_npu.npu_one_hot, torch.tensor([[2, 3, -1, 0]]), -1, 3, 0.5, -2)
    assert result.dtype == FP32
    assert result.tolist() == [[[-2, -2, 0.5], [-2] * 3, [-2] * 3, [0.5, -2, -2]]]


@no_bfloat16
def test_sign_bits(dtype):
    x = torch.randint(-2, 2, (43,)).to(dtype)
    packed = call(torch_npu.npu_sign_bits_pack, x, 2)
    assert packed.tolist() == np.packbits(x >= 0, bitorder="little").reshape(2, 3).tolist()
    signs = call(torch_npu.npu_sign_bits_unpack, packed.flatten(), 4, dtype)
    assert signs.shape == (4, 12) and signs.dtype == dtype
    assert signs.flatten().tolist() == [1 if v >= 0 else -1 for v in x] + [-1] * 5


def test_copy_memory():
    target = torch.zeros(2, 3).npu()
    assert torch_npu.copy_memory_(target, ones(2, 3)) is target and target.eq(1).all()


def test_refusals():
    x = ones(2, 3)
    for name, arguments, message in [
        ("linear", (x, ones(4, 2)), r"weight must have shape \[4, 3\]"),
        ("linear", (x, x, torch.ones(2, device="npu:1")), "found at least two devices"),
        ("bmmV2", (x, x, []), "a row for each column"),
        ("conv2d", (x[None, None], x[None, None], None, [1], [0], [1], 1), "must have 2 values"),
        ("silu", (x.to(BF16),), "float32 or float16"),
        ("layer_norm_eval", (x, [2]), "normalized_shape must be the last sizes"),
        ("transpose", (x, [1, -1]), "each of 2 dimensions once"),
        ("pad", (x, [-1, 0]), "paddings must be from 0"),
        ("pad", (x, [1] * 5), "at most 4 values"),
        ("slice", (x, [0, 2], [2, 2]), "at most 3 in dimension 1, but got 4"),
        ("indexing", (x, [0], [1], [0]), "must not be 0"),
        ("indexing", (x, [2], [3], [1], 0, 0, 0, 0, 1), "needs begin inside it"),
        ("indexing", (x, *itertools.repeat([1] * 3, 3)), "indexes 3 dimensions"),
        ("indexing", (x, *itertools.repeat([1] * 2, 3), 0, 0, 3), "may set one bit"),
        ("sign_bits_pack", (x[0], 2), "size must divide"),
        ("sign_bits_unpack", (x[0].to(UINT8), 2, BF16), "float32 or float16"),
    ]:
        with pytest.raises(RuntimeError, match=f"npu_{name}: .*{message}"):
            getattr(torch_npu, f"npu_{name}")(*arguments)
    for name, arguments in [
        ("linear", (x.to(INT8), x.to(INT8))),
        ("bmmV2", (x, x.T, [2, 2])),
        ("one_hot", (x, 0)),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            getattr(torch_npu, f"npu_{name}")(*arguments)


def convolution_sample(axes):
    images, weight = single(2, 2, *[3] * axes), trained(single(3, 2, *[2] * axes))
    return samples.call(images, weight, None, [1] * axes, [0] * axes, [1] * axes, 1)


def test_prefetch_only_checks_its_range():
    x = torch.ones(3).npu()
    assert torch_npu.npu_prefetch(x, x, 100, 11) is None
    with pytest.raises(RuntimeError, match="offset must be less than the 12 bytes"):
        torch_npu.npu_prefetch(x, None, 1, 12)
    with pytest.raises(RuntimeError, match="max_size must be at least 1, but got 0"):
        torch_npu.npu_prefetch(x, None, 0)


SAMPLES = {
    "npu.npu_linear": lambda: samples.call(trained(half(3, 4)), half(5, 4), half(5)),
    "npu.npu_bmmV2": lambda: samples.call(trained(half(2, 3, 4)), half(2, 4, 5), []),
    "npu.npu_conv2d": lambda: convolution_sample(2),
    "npu.npu_conv3d": lambda: convolution_sample(3),
    "npu.npu_silu": lambda: samples.call(trained(half(3))),
    "npu.npu_silu_": lambda: samples.call(half(3)),
    "npu.npu_mish": lambda: samples.call(trained(half(3))),
    "npu.npu_layer_norm_eval": lambda: samples.call(half(3, 4), [4], half(4)),
    "npu.npu_transpose": lambda: samples.call(half(3, 4), [1, 0]),
    "npu.npu_reshape": lambda: samples.call(half(3, 4), [2, 6]),
    "npu.npu_confusion_transpose": lambda: samples.call(trained(half(3, 4)), [1, 0], [2, 6], True),
    "npu.npu_broadcast": lambda: samples.call(half(3), [2, 3]),
    "npu.npu_pad": lambda: samples.call(half(3, 4), [1, 2]),
    "npu.npu_prefetch": lambda: samples.call(half(3), None, 4),
    "npu.copy_memory_": lambda: samples.call(half(3), half(3)),
    "npu.npu_sign_bits_pack": lambda: samples.call(half(11), 2),
    "npu.npu_sign_bits_unpack": lambda: samples.call(ones(3, dtype=UINT8), 2, FP16),
    "npu.npu_slice": lambda: samples.call(half(3, 4), [1, 0], [2, 3]),
    "npu.npu_indexing": lambda: samples.call(half(3, 4), [0, 3], [2, 0], [1, -2]),
    "npu.npu_max.dim": lambda: samples.call(trained(half(3, 4)), 1),
    "npu.npu_min.dim": lambda: samples.call(half(3, 4), 0),
    "npu.npu_sort_v2": lambda: samples.call(half(3, 4)),
    "npu.npu_one_hot": lambda: samples.call(samples.int32(2, 0), depth=3),
}
