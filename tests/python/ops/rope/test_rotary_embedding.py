import pytest
import torch
import torch_npu
from float64_checks import assert_rounds, every_float
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int32
from serving_reference import (
    FP16,
    every_half,
    interleave_rope,
    ints,
    normal,
    npu,
)

import foothill


def rotated(x, cos, sin, halves=True):
    """Multiplies the first pairs of each head by cos + i sin."""
    x, n = x.double().clone(), cos.size(-1)
    a, b = (
        (x[..., :n], x[..., n : 2 * n]) if halves else (x[..., : 2 * n : 2], x[..., 1 : 2 * n : 2])
    )
    product = torch.complex(a, b) * torch.complex(cos.double(), sin.double())
    a[:], b[:] = product.real, product.imag
    return x


@pytest.mark.parametrize("cache_dtype", [FP16, torch.float32], ids=str)
@pytest.mark.parametrize("halves", [False, True])
def test_rotary_embedding_turns_in_place(halves, cache_dtype, tier):
    both, cache, positions = (
        normal(5, 72),
        normal(9, 24, dtype=cache_dtype),
        torch.tensor([8, 0, 3, 3, 1]),
    )
    query, key = (x.contiguous().npu() for x in both.split(48, 1))
    with foothill.allow_hazards("argument"):  # A chip reads only the first table of a process.
        torch_npu._npu_rotary_embedding(positions.npu(), query, key, 24, cache.npu(), halves)
    ours = torch.cat([query, key], 1)
    expected = rotated(both.view(5, 3, 24), *cache[positions, None].chunk(2, -1), halves)
    assert_rounds(ours, expected.flatten(1))


@every_float
@pytest.mark.parametrize("rotary_mode", ["half", "interleave"])
@pytest.mark.parametrize(
    ("sections", "cache_mode", "axes"),
    [
        (None, "default", [0] * 16),
        ([8, 12, 12], "default", [0] * 8 + [1] * 12 + [2] * 12),
        ([16] * 4, "default", sorted([0, 1, 2, 3] * 16)),
        ([24, 20, 20], "interleave", [0, 1, 2] * 20 + [0] * 4),
    ],
)
def test_mrope(sections, cache_mode, axes, rotary_mode, dtype):
    n = len(axes)
    q, k, cache = (
        normal(5, 256, dtype=dtype),
        normal(5, 128, dtype=dtype),
        normal(9, 2 * n, dtype=dtype),
    )
    positions = torch.randint(9, (max(axes) + 1, 5))
    results = torch_npu.npu_mrope(
        *npu((positions.squeeze(0), q, k, cache)),
        128,
        mrope_section=sections,
        rotary_mode=rotary_mode,
        cache_mode=cache_mode,
    )
    angles = [cache[positions[axes].T, first + torch.arange(n)][:, None] for first in (0, n)]
    for result, x in zip(results, (q, k), strict=True):
        assert_rounds(
            result, rotated(x.view(5, -1, 128), *angles, rotary_mode == "half").flatten(1)
        )


@every_half
def test_interleave_rope(dtype, tier):
    x, (cos, sin) = normal(2, 3, 5, 64, dtype=dtype), normal(2, 2, 1, 5, 64, dtype=dtype)
    assert_rounds(torch_npu.npu_interleave_rope(*npu((x, cos, sin))), interleave_rope(x, cos, sin))


SAMPLES = {
    "atb._npu_rotary_embedding": lambda: call(
        int32(2, 0), half(2, 16), half(2, 8), 8, half(3, 8), True
    ),
    "npu.npu_mrope": lambda: call(int32(2, 0), half(2, 64), half(2, 32), half(3, 32), 32),
    "npu.npu_interleave_rope": lambda: call(
        half(2, 3, 2, 64), half(2, 1, 2, 64), half(2, 1, 2, 64)
    ),
}


@refusals(("name", "changes", "message"), [
    ("atb._npu_rotary_embedding", {"positions": ints(0, 3)}, OfValues("from 0 to 2, but got 3")),
    ("atb._npu_rotary_embedding", {"key": normal(2, 12)}, "with heads of head_size = 8"),
    ("npu.npu_mrope", {"mrope_section": [16, 24, 24]}, "add up to half the width"),
    ("npu.npu_mrope", {"head_size": 16}, "multiples of 32"),
    ("npu.npu_interleave_rope", {"x": normal(2, 3, 2, 32)}, "of x must be 64"),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
