"""Ill-typed kernels. MLIR's verifier does not run, so the interpreter must refuse them."""

import pytest
import torch
from launching import tl, triton


@triton.jit
def integer_mask(x, at):
    return tl.load(x + at, at)


@triton.jit
def integer_mask_of_an_atomic(x, at):
    return tl.atomic_add(x + at, 1.0, at)


@triton.jit
def sum_with_a_block_pointer(x, at):
    return tl.load(tl.make_block_ptr(x, (64,), (1,), (0,), (64,), (0,)) + 4096)


@triton.jit
def joined_types(x, at):
    return tl.split(tl.join(at.to(tl.int8), at.to(tl.int64)))[1]


@triton.jit
def concatenated_types(x, at):
    return tl.sum(tl.cat(at.to(tl.int8), at.to(tl.int64), can_reorder=True))


@triton.jit
def pointer_or_integer(x, at):
    return tl.load(tl.where(at < 3, x + at, at))


@triton.jit
def unequal_batches(x, at):
    return tl.sum(tl.dot(tl.full((64, 4, 4), 1, tl.float32), tl.full((1, 4, 4), 1, tl.float32)))


@triton.jit
def mean_of_two(a, b):
    return (a + b) / 2


@triton.jit
def combiner_of_another_type(x, at):
    return tl.reduce(at, 0, mean_of_two)


@triton.jit
def one_of_two(a, i, b, j):
    return a + b


@triton.jit
def combiner_with_too_few_results(x, at):
    return tl.reduce((at, at), 0, one_of_two)[1]


@triton.jit
def block_as_a_condition(x, at):
    while at < 3:
        at += 1
    return at


@triton.jit(debug=True)
def integer_assertion(x, at):
    tl.device_assert(at + 1)
    return at


@triton.jit(debug=True)
def store_result(x, FUNCTION: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(x + at, FUNCTION(x, at))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (integer_mask, "mask of tt.load must be boolean"),
        (integer_mask_of_an_atomic, "mask of tt.atomic_rmw must be boolean"),
        (sum_with_a_block_pointer, "takes no block pointer"),
        (joined_types, "must have one type"),
        (concatenated_types, "must have one type"),
        (pointer_or_integer, "must have one type"),
        (unequal_batches, "one batch size, but have 64 and 1"),
        (combiner_of_another_type, "must return values of the types that it takes"),
        (combiner_with_too_few_results, "must return values of the types that it takes"),
        (block_as_a_condition, "a condition must be a scalar"),
        (integer_assertion, "device_assert must be boolean"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_ill_typed_kernel_is_refused(function, message):
    # The front end refuses some of these itself, and more in later releases.
    with pytest.raises((RuntimeError, triton.CompilationError)) as caught:
        store_result[(1,)](torch.zeros(64).npu(), function)
    assert caught.type is triton.CompilationError or message in str(caught.value)


def test_a_descriptor_from_the_host_is_refused():
    from triton.tools.tensor_descriptor import TensorDescriptor

    @triton.jit
    def kernel(descriptor):
        descriptor.store([0], descriptor.load([0]))

    with pytest.raises(NotImplementedError, match="descriptors made on the host"):
        kernel[(1,)](TensorDescriptor.from_tensor(torch.zeros(64).npu(), [16]))
