import pytest
import torch
import torch_npu
from refusals import OfValues, assert_refuses, refusals
from samples import NZ, arguments_of, call, half, int32, on_950
from serving_reference import ints, normal, npu

SLOTS = ints(17, -1, 0, 47, 5)


def stored(cache, rows, nz=False):
    cache = cache.clone()
    for slot, row in zip(SLOTS.tolist(), rows, strict=True):
        if slot >= 0 and nz:
            cache[slot // 16, :, slot % 16] = row.view(cache.size(1), -1)
        elif slot >= 0:
            cache[slot // 16, slot % 16] = row
    return cache


def scatter_plain(*arguments):
    torch_npu.npu_scatter_pa_kv_cache(*arguments, cache_mode="Norm")


@pytest.mark.parametrize("store", [torch_npu._npu_reshape_and_cache, scatter_plain])
def test_tokens_reach_their_slots_in_strided_caches(store):
    key, value = normal(5, 7, 2).mT, normal(5, 2, 3)
    both = normal(3, 16, 2, 13)
    ours = both.npu()
    arguments = key.npu(), value.npu(), ours[..., :7], ours[..., 7::2], SLOTS.npu()
    if store is torch_npu._npu_reshape_and_cache:
        with pytest.raises(RuntimeError, match="key_cache must be contiguous"):
            store(*arguments)
        return
    store(*arguments)
    both[..., :7], both[..., 7::2] = stored(both[..., :7], key), stored(both[..., 7::2], value)
    assert torch.equal(ours.cpu(), both)


def test_one_cache_alone(ascend950):
    key, cache = normal(5, 2, 7), normal(3, 16, 2, 7)
    first, second = npu((cache, cache))
    torch_npu._npu_reshape_and_cache_siso(key.npu(), first, SLOTS.npu())
    assert torch_npu.npu_scatter_pa_cache(key.npu(), SLOTS.npu(), key_cache=second) is second
    assert torch.equal(first.cpu(), stored(cache, key)) and torch.equal(first, second)


def test_nz_caches():
    rows, cache = normal(5, 2, 32), normal(3, 4, 16, 16)
    expected = stored(cache, rows, nz=True)
    tagged = [torch_npu.npu_format_cast(cache.npu(), NZ) for _ in range(2)]
    torch_npu._npu_reshape_and_cache(rows.npu(), rows.npu(), *tagged, SLOTS.npu())
    by_head = npu([cache.view(3, 2, 2, 16, 16)] * 2)
    copies = torch_npu.npu_scatter_pa_kv_cache_functional(*npu([rows, rows]), *by_head, SLOTS.npu())
    for result in (*tagged, *copies):
        assert torch.equal(result.cpu().view_as(cache), expected)
    assert torch.equal(by_head[0].cpu().view_as(cache), cache)
    key, value = half(2, 2, 32), half(2, 2, 32)
    torch_npu.npu_gather_pa_kv_cache(*tagged, int32([1]), int32(2), key, value)
    assert torch.equal(key[1].cpu(), rows[0])


@pytest.mark.parametrize("cumulative", [False, True])
def test_sequences_are_read_back(cumulative):
    caches = normal(5, 4, 2, 8), normal(5, 4, 2, 16)
    table, lengths, starts = ints([4, 0, 9], [9, 9, 9], [9, 2, 3]), [6, 0, 5], ints(0, 0, 7)
    expected = [
        torch.stack([
            cache[table[i, starts[i] // 4 + j // 4], j % 4]
            for i, length in enumerate(lengths)
            for j in range(length)
        ])
        for cache in caches
    ]  # fmt: skip
    arguments = npu((*caches, table, ints(0, 6, 6, 11) if cumulative else ints(*lengths)))
    options = {"seq_starts": starts.npu(), "cumsum": cumulative}
    key, value = half(11, 2, 8), half(11, 2, 16)
    for results in (
        torch_npu.npu_gather_pa_kv_cache_functional(
            *arguments, key, value, seq_offset=starts.npu(), is_seq_lens_cumsum=cumulative
        ),
        torch_npu.atb.npu_paged_cache_load(*arguments, **options),
        torch.ops.atb.npu_paged_cache_load(*arguments, **options, key=key, value=value),
    ):
        torch.testing.assert_close([x.cpu() for x in results], expected, rtol=0, atol=0)
    assert torch.equal(key.cpu(), expected[0])


def scatter(**options):
    caches = half(2, 4, 2, 8), half(2, 4, 2, 8)
    return call(half(3, 2, 8), half(3, 2, 8), *caches, int32(6, -1, 0), **options)


def gather(*outs, **options):
    return call(half(2, 4, 2, 8), half(2, 4, 2, 8), int32([1, 0]), int32(5), *outs, **options)


def gather_into():
    return gather(half(5, 2, 8), half(5, 2, 8))


SAMPLES = {
    "atb._npu_reshape_and_cache": scatter,
    "atb._npu_reshape_and_cache_siso": lambda: call(half(1, 2, 8), half(2, 4, 2, 8), int32(6)),
    "npu.npu_scatter_pa_kv_cache": lambda: scatter(cache_mode="Norm"),
    "npu.npu_scatter_pa_kv_cache_functional": lambda: scatter(cache_mode=None),
    "npu.npu_scatter_pa_cache.value": on_950(
        lambda: call(half(1, 2, 8), int32(6), key_cache=half(2, 4, 2, 8))
    ),
    "npu.npu_gather_pa_kv_cache": gather_into,
    "npu.npu_gather_pa_kv_cache_functional": gather_into,
    "atb.npu_paged_cache_load": gather,
    "atb.npu_paged_cache_load.out": lambda: gather(key=half(5, 2, 8), value=half(5, 2, 8)),
}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "atb._npu_reshape_and_cache",
            {"slot_indices": ints(0, 1, 8)},
            OfValues("from -1 to 7, but got 8"),
        ),
        (
            "atb._npu_reshape_and_cache",
            {"value_cache": normal(1, 4, 2, 8)},
            OfValues("-1 to 3, but got 6"),
        ),
        ("atb._npu_reshape_and_cache", {"value": normal(3, 2, 4)}, "must have shape [2, 4, 2, 4]"),
        ("npu.npu_scatter_pa_kv_cache", {"cache_mode": "PA_NZ"}, "[blocks, 1, block_size, 16]"),
        ("npu.npu_scatter_pa_kv_cache", {"seq_lens": ints(1)}, "seq_lens is not implemented"),
        ("npu.npu_scatter_pa_cache.value", {}, "needs an Ascend 950"),
        (
            "npu.npu_gather_pa_kv_cache",
            {"block_tables": ints([1, 2])},
            OfValues("[0][1] must name one of"),
        ),
        (
            "npu.npu_gather_pa_kv_cache",
            {"seq_lens": ints(2**31 - 1)},
            OfValues("at least 3 columns"),
        ),
        (
            "npu.npu_gather_pa_kv_cache",
            {"value": normal(4, 2, 8)},
            OfValues("room for the 5 tokens"),
        ),
        ("npu.npu_gather_pa_kv_cache", {"is_seq_lens_cumsum": True}, OfValues("must start at 0")),
    ],
)
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
