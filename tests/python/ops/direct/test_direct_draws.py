"""Random fills by the counter-based generator."""

import pytest
import torch

from foothill import _C

COUNT = 200_003
every_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def drawn(dtype, fill, *parameters, seed=7):
    generator = torch.Generator("npu").manual_seed(seed)
    x = torch.empty(COUNT, dtype=dtype, device="npu")
    return getattr(x, fill)(*parameters, generator=generator).cpu().double()


def assert_independent(x):
    for lag in 1, 8, 16, 32:
        for y in x, (x - x.mean()).abs():
            assert torch.stack([y[lag:], y[:-lag]]).corrcoef()[0, 1].abs() < 0.01


def assert_distributed(x, cdf):
    """By Kolmogorov's distance, with room for the steps of bfloat16."""
    assert (cdf(x.sort().values) - torch.arange(COUNT) / COUNT).abs().max() < 0.008
    assert_independent(x)


@every_half
def test_uniform(tier, dtype):
    x = drawn(dtype, "uniform_", -1, 3)
    assert (x.min(), x.max()) == (-1, 3 - 2 * torch.finfo(dtype).eps)
    assert_distributed(x, lambda x: (x + 1) / 4)


@every_half
def test_normal(tier, dtype):
    assert_distributed(drawn(dtype, "normal_", 1, 2), lambda x: torch.special.ndtr((x - 1) / 2))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
def test_bernoulli(tier, dtype):
    x = drawn(dtype, "bernoulli_", 0.3)
    assert x.unique().tolist() == [0, 1]
    assert x.mean().item() == pytest.approx(0.3, abs=0.004)
    assert_independent(x)
    assert not drawn(dtype, "bernoulli_", 0).any()
    assert drawn(dtype, "bernoulli_", 1).all()


def test_only_the_seed_decides_a_mask(tier):
    mask = drawn(torch.bool, "bernoulli_", 0.5)
    assert not torch.equal(mask, drawn(torch.bool, "bernoulli_", 0.5, seed=8))
    _C.use_tier("portable")
    assert torch.equal(mask, drawn(torch.float16, "bernoulli_", 0.5))
