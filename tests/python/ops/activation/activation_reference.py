"""The activations in float64."""

import math

import torch


def gelu(x, tanh):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x / 2 * (1 + (inner.tanh() if tanh else torch.erf(x / math.sqrt(2))))


def halves(x, left, dim=-1):
    return x.chunk(2, dim)[:: 1 if left else -1]
