"""Operands whose products are exact, with their values."""

import torch
from low_precision import E4M3, FP32, HIF8, UINT8, VALUES, paired, per_element, powers_of_two


def whole(*shape, dtype=FP32, most=3):
    """Small integers, whose products no dtype rounds."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def microscaled(*shape, axis):
    """Codes, their E8M0 scales in upstream's layout, and the values."""
    block = (1, 32) if axis == -1 else (32, 1)
    blocks = (*shape[:-2], shape[-2] // block[0], shape[-1] // block[1])
    codes, exponents = whole(*shape), torch.randint(125, 129, blocks, dtype=UINT8)
    values = codes * per_element(powers_of_two(exponents), shape, block)
    return codes.to(E4M3), paired(exponents, axis).view(torch.float8_e8m0fnu), values


def hifloat8(*shape):
    codes = torch.randint(8, 32, shape, dtype=UINT8)
    return codes, VALUES[HIF8][codes.long()]
