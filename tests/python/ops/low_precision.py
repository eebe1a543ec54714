"""Definitions of the low-precision formats that share nothing with the kernels."""

import math

import torch
import torch_npu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INT8, UINT8, INT32, INT4 = torch.int8, torch.uint8, torch.int32, torch.quint4x2
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch_npu.float8_e8m0fnu
HIF8, E2M1, E1M2 = torch_npu.hifloat8, torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2
NZ = 29
NEEDS_950 = "needs an Ascend 950, but the chip is Ascend910B3. Set FOOTHILL_CHIP=Ascend950PR"


def _hifloat8(code):
    special = {0x00: 0.0, 0x80: math.nan, 0x6F: math.inf, 0xEF: -math.inf}
    if code in special:
        return special[code]
    sign, bits = (-1) ** (code >> 7), f"{code:08b}"[1:]
    if bits.startswith("0000"):
        return sign * 2.0 ** (int(bits, 2) - 23)
    widths = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
    prefix = next(prefix for prefix in widths if bits.startswith(prefix))
    end = len(prefix) + widths[prefix]
    field, fraction = bits[len(prefix) : end], bits[end:]
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return sign * 2.0**exponent * (1 + int(fraction, 2) / 2 ** len(fraction))


def _signed(sizes):
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64)


#: The value of each code.
VALUES = {
    E4M3: torch.arange(256).to(UINT8).view(E4M3).double(),
    E5M2: torch.arange(256).to(UINT8).view(E5M2).double(),
    HIF8: torch.tensor([_hifloat8(code) for code in range(256)], dtype=torch.float64),
    E2M1: _signed([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]),
    E1M2: _signed([step / 4 for step in range(8)]),
}
LARGEST = {INT8: 127, INT4: 7, E4M3: 448, E5M2: 57344, HIF8: 32768, E2M1: 6, E1M2: 1.75}
_LOWEST = {INT8: -128, INT4: -8}


def rounded(x, dtype, mode="rint"):
    """The value that each element is quantised to, as float64."""
    x = x.double()
    if dtype in _LOWEST:
        return x.nan_to_num(0).round().clamp(_LOWEST[dtype], LARGEST[dtype])
    table = VALUES[dtype][: len(VALUES[dtype]) // 2]
    sizes = table[table.isfinite()].sort().values
    size = x.nan_to_num(0).abs().clamp(max=sizes[-1]).contiguous()
    upper = torch.searchsorted(sizes, size)
    above, below = sizes[upper], sizes[torch.searchsorted(sizes, size, right=True) - 1]
    if mode == "floor":
        up = x < 0
    else:
        tie_goes_up = (upper % 2 == 0) | (mode == "round" or dtype == HIF8)
        up = (2 * size > above + below) | (2 * size == above + below) & tie_goes_up
    value = torch.where(up, above, below).copysign(x)
    return value.masked_fill(x.isnan(), math.nan if len(table) > 8 else 0)


def pack_nibbles(codes):
    nibbles = (codes & 15).to(UINT8)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def pack_int4(values):
    return pack_nibbles(values).view(INT32)


def decoded(codes, dtype):
    """The values in an operator's output, as float64."""
    codes = codes.cpu().contiguous()
    if dtype == INT8:
        return codes.double()
    codes = codes.view(UINT8).long()
    if dtype in (INT4, E2M1, E1M2):
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    return ((codes ^ 8) - 8).double() if dtype == INT4 else VALUES[dtype][codes]


def assert_same(actual, expected):
    torch.testing.assert_close(
        actual.cpu().double(), expected.cpu().double(), rtol=0, atol=0, equal_nan=True
    )


def moved(value, device):
    if isinstance(value, list | tuple):
        return [moved(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


def call(operator, *arguments, **options):
    """Calls an operator with its tensors on the npu, and checks that Meta agrees with it."""

    def on(device):
        named = {name: moved(value, device) for name, value in options.items()}
        return operator(*moved(arguments, device), **named)

    real, meta = on("npu"), on("meta")
    several = isinstance(real, tuple)
    for a, b in zip(real, meta, strict=True) if several else [(real, meta)]:
        assert (a.shape, a.dtype, a.device.type) == (b.shape, b.dtype, "npu")
    return tuple(tensor.cpu() for tensor in real) if several else real.cpu()


def ones(*shape, dtype=FP32):
    return torch.ones(shape).to(dtype).npu()


def integers(*shape, limit=128):
    return torch.randint(-limit, limit, shape, dtype=INT8)


def words_of(scales):
    """The 64-bit words that hold float32 scales."""
    return scales.view(INT32).long()


def per_element(scales, shape, block):
    """Repeats the scales of blocks over the last two dimensions of `shape`."""
    repeated = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return repeated[..., : shape[-2], : shape[-1]]


def block_magnitudes(x, block):
    padded = torch.nn.functional.pad(x, (0, -x.size(-1) % block[1], 0, -x.size(-2) % block[0]))
    return (
        padded.abs().unflatten(-1, (-1, block[1])).amax(-1).unflatten(-2, (-1, block[0])).amax(-2)
    )


def powers_of_two(codes):
    """The values of E8M0 codes."""
    return torch.exp2(codes.double() - 127).masked_fill(codes == 255, math.nan)


def microscaled(x, dtype, block=(1, 32), bound=None):
    """The elements and E8M0 codes of the OCP rule, or of the least scales that respect `bound`."""
    magnitudes = block_magnitudes(x.double(), block)
    if bound:
        exponents = (magnitudes / bound).log2().ceil()
    else:
        exponents = magnitudes.log2().floor() - math.floor(math.log2(LARGEST[dtype]))
    codes = torch.where(magnitudes.isfinite(), exponents.clamp(min=-127) + 127, 255).to(UINT8)
    return rounded(x / per_element(powers_of_two(codes), x.shape, block), dtype), codes


def paired(codes, axis):
    """Upstream's layout of E8M0 codes whose blocks lie along `axis`, which is negative."""
    padded = torch.nn.functional.pad(codes.movedim(axis, -1), (0, codes.size(axis) % 2))
    return padded.unflatten(-1, (-1, 2)).movedim(-2, axis - 1).contiguous()


def wide_ranging(*shape, dtype=BF16):
    """Random values whose sizes differ from row to row and from column to column."""
    rows, columns = (2 ** torch.randint(-5, 5, (size,)).float() for size in shape[-2:])
    return (torch.randn(shape) * rows[:, None] * columns).to(dtype)
