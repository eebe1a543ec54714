import math

import samples
import torch
import torch_npu
from refusals import assert_refuses


def draw(rate, seed):
    generator = torch.Generator("npu").manual_seed(seed)
    return torch_npu.npu_sim_exponential_(torch.empty(20001).npu(), rate, generator=generator).cpu()


def test_sim_exponential_follows_its_distribution_and_its_generator():
    values = draw(2.5, seed=1)
    quantiles = 1 - torch.exp(-2.5 * values.double().sort().values)
    assert (quantiles - torch.linspace(0, 1, 20001)).abs().max() < 0.02
    assert torch.equal(values, draw(2.5, seed=1))
    assert not torch.equal(values, draw(2.5, seed=2))


def test_extreme_rates():
    assert draw(math.inf, seed=1).eq(0).all()
    arguments = {"self": samples.half(3), "lambd": 0}
    assert_refuses("npu_sim_exponential_", arguments, "expects lambd > 0.0, but found lambd=0")


SAMPLES = {
    "npu.npu_sim_exponential_": samples.hiding("a seed", lambda: samples.call(samples.half(3, 4)))
}
