"""A compiled update of an input gives eager's values, and copies no cache."""

import copy
import random

import pytest
import torch
import torch_npu
from torch.testing import assert_close


@torch.library.custom_op("reinplace_test::store", mutates_args=["cache"])
def store(cache: torch.Tensor, token: torch.Tensor, at: torch.Tensor) -> None:
    cache.view(-1, *token.shape[1:]).index_copy_(0, at, token)


def by_atb(cache, token, at):
    torch_npu._npu_reshape_and_cache(token, token * 2, cache[0], cache[1], at.int())


def by_scatter_pa(cache, token, at):
    keys, values = cache.unbind()
    torch_npu.npu_scatter_pa_kv_cache(token, token * 2, keys, values, at, cache_mode="Norm")


def by_scatter_nd(cache, token, at):
    torch_npu.npu_scatter_nd_update_(cache.view(-1, 4, 32), at[:, None], token)


def by_custom_operator(cache, token, at):
    for layer in cache:
        store(layer, token, at)
        token = token + layer[0, 5]


def by_flat_index(cache, token, at):
    for layer in cache.unbind():
        layer.flatten(0, 1)[at] = token


def by_slices(cache, token, at):
    cache[1, :, 5:6] += token
    cache[0, 3, 5] = token[0]
    cache.transpose(1, 2)[0].index_fill_(0, at, 3)


@pytest.mark.parametrize(
    "update",
    [by_atb, by_scatter_pa, by_scatter_nd, by_custom_operator, by_flat_index, by_slices],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_cache_is_copied(compiler, update, dynamic):
    def step(cache, token, at):
        update(cache, token, at)
        return cache[:, 0, 5] + 1, cache

    inputs = torch.randn(2, 256, 16, 4, 32).half().npu(), torch.randn(1, 4, 32).half().npu()
    inputs = (*inputs, torch.tensor([5]).npu())
    twins, compiled = copy.deepcopy(inputs), compiler(step, dynamic=dynamic)
    assert_close(compiled(*twins), step(*inputs))
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    assert compiled(*twins)[1] is twins[0]
    assert torch.npu.max_memory_allocated() - before < inputs[0].nbytes / 16


@pytest.mark.parametrize("by_base", [False, True])
def test_a_custom_operator_writes_in_place_in_either_of_pytorchs_forms(compiler, by_base):
    def step(cache, token, at):
        out = torch.zeros_like(token)
        store(cache, token, at)
        store(out, token * 2, at * 0)
        return out

    cache, token = torch.zeros(1024, 64).npu(), torch.ones(1, 64).npu()
    compiled, at = compiler(step), torch.tensor([5]).npu()
    with torch._inductor.config.patch(enable_auto_functionalized_v2=by_base):
        assert compiled(cache, token, at).eq(2).all()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    compiled(cache, token, at)
    assert torch.npu.max_memory_allocated() - before < cache.nbytes / 16
    assert cache.sum() == cache[5].sum() == 64


VIEWS = [
    lambda x: x,
    lambda x: x[1],
    lambda x: x[0],
    lambda x: x[:, 1:3],
    lambda x: x.transpose(0, 2),
    lambda x: x.view(16, 4)[2:9],
    lambda x: x.unbind(1)[2],
    lambda x: x.chunk(2, -1)[1],
    lambda x: x[2].t(),
]
STATEMENTS = [
    lambda x, y, kept: x.add_(y.sum()),
    lambda x, y, kept: x.mul_(-0.5).sin_(),
    lambda x, y, kept: x.copy_(x.flip(0)),
    lambda x, y, kept: x.copy_(x + y.flatten()[0]),
    lambda x, y, kept: x.fill_(3),
    lambda x, y, kept: kept.append(x.clone()),
    lambda x, y, kept: kept.append(x + 1) or x.copy_(kept[-1]),
    lambda x, y, kept: kept.append(x),
    lambda x, y, kept: kept and x.sub_(kept[0].mean()),
    lambda x, y, kept: x.is_contiguous() and store(x, x.flip(0)[:1] * 2, x.new_ones(1).long()),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_of_writes_through_views(compiler, seed):
    choose = random.Random(seed).choice
    program = [
        (choose(STATEMENTS), choose(VIEWS), choose((0, 0, 1)), choose(VIEWS), choose((0, 1)))
        for _ in range(4)
    ]

    def run(*inputs):
        kept = []
        for statement, written, which, read, other in program:
            statement(written(inputs[which]), read(inputs[other]), kept)
        return kept, inputs[0] * 1

    inputs = [torch.randn(4, 4, 4).npu() for _ in range(2)]
    twins = copy.deepcopy(inputs)
    assert_close((compiler(run)(*twins), twins), (run(*inputs), inputs))
