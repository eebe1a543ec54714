"""What is timed. Matmul sizes are m x k x n."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import torch_npu

from foothill._cli.bench import int8_peers, models
from foothill._cli.bench.measure import Call, Case
from foothill._torch import cpu_kernels

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = {"bf16": BF16, "fp16": FP16, "fp32": FP32}


def _integers(rows: int, columns: int, limit: int) -> torch.Tensor:
    return torch.randint(-limit, limit, (rows, columns), dtype=torch.int8)


def _pack_int4(values: torch.Tensor) -> torch.Tensor:
    return torch_npu.npu_convert_weight_to_int4pack(values.int().contiguous().to("npu"))


def _quant_matmul(gelu: bool, form: str, m: int, k: int, n: int) -> Case:
    limit = 8 if form == "int4" else 128
    a, b = _integers(m, k, limit), _integers(k, n, limit)
    step, scale = 1 / limit, (torch.rand(n) + 0.5) * 3 / (limit * k**0.5)
    x1, x2 = (_pack_int4(t) if form == "int4" else t.to("npu") for t in (a, b))
    if form == "nz":
        x2 = torch_npu.npu_format_cast(x2, torch_npu.Format.FRACTAL_NZ)
    rows, columns = torch.full((m,), step).to("npu"), scale.to("npu")
    if gelu:
        ours = partial(torch_npu.npu_quant_matmul_gelu, x1, x2, rows, columns)
    else:
        ours = partial(
            torch_npu.npu_quant_matmul, x1, x2, columns, pertoken_scale=rows, output_dtype=FP16
        )
    find_peers = int8_peers.eager_peers if form == "nd" else int8_peers.packed_peers
    product = a.float() @ b.float() * (step * scale)
    return Case(
        ours,
        find_peers(a, b, step, scale, gelu),
        F.gelu(product) if gelu else product,
        m * k * n,
        torch.quint4x2 if form == "int4" else torch.int8,
        x1.nbytes + x2.nbytes + 2 * m * n,
    )


def _weight_only(form: str, m: int, k: int, n: int) -> Case:
    """Weights lie as a linear layer's do. int4 has a scale for each 128 of them."""
    group = 128 if form == "int4" else k
    x, rows = torch.randn(m, k).to(BF16), _integers(n, k, 8 if form == "int4" else 128)
    scale = (torch.rand(k // group, n) + 0.5).to(BF16)
    if form == "int4":
        weight = _pack_int4(rows).T
        packed = cpu_kernels.pack_int4_weight(rows.int() + 8, 1)
        factors = torch.stack([scale, torch.zeros_like(scale)], -1)
        peer: Call = partial(cpu_kernels.int4_weight_mm, x, packed, group, factors)
    else:
        weight, peer = rows.to("npu").T, partial(cpu_kernels.int8_weight_mm, x, rows, scale[0])
    ours = partial(
        torch_npu.npu_weight_quant_batchmatmul,
        x.to("npu"),
        weight,
        scale.to("npu"),
        antiquant_group_size=group % k,
    )
    expected = x.float() @ (rows.T * scale.float().repeat_interleave(group, 0))
    return Case(ours, {"PyTorch": peer}, expected, m * k * n, FP32, weight.nbytes + scale.nbytes)


def _float_peers(bind: Callable[..., Call], *inputs: torch.Tensor) -> dict[str, Call]:
    """Also in float32, which is what people run on a CPU without fast 16-bit kernels."""
    peers = {"PyTorch fp32": bind(*(tensor.float() for tensor in inputs))}
    if inputs[0].dtype != FP32:
        peers["PyTorch"] = bind(*inputs)
    return peers


def _float_case(
    function: Callable[..., torch.Tensor],
    form: str,
    shapes: list[tuple[int, ...]],
    multiply_adds: int,
    ours: Callable[..., torch.Tensor] | None = None,
) -> Case:
    host = [torch.randn(shape).to(DTYPES[form]) for shape in shapes]
    peers = _float_peers(partial(partial, function), *host)
    expected = peers["PyTorch fp32"]()
    return Case(
        partial(ours or function, *(tensor.to("npu") for tensor in host)),
        peers,
        expected,
        multiply_adds,
        DTYPES[form],
        sum(tensor.numel() for tensor in [*host, expected]) * host[0].itemsize,
    )


def _linear(form: str, m: int, k: int, n: int) -> Case:
    return _float_case(F.linear, form, [(m, k), (n, k), (n,)], m * k * n)


def _transpose_batchmatmul(form: str, batch: int, m: int, k: int, n: int) -> Case:
    return _float_case(
        lambda a, b: torch.bmm(a, b).transpose(0, 1).contiguous(),
        form,
        [(batch, m, k), (batch, k, n)],
        batch * m * k * n,
        torch_npu.npu_transpose_batchmatmul,
    )


def _convolution(form: str, batch: int, channels: int, side: int, taps: int) -> Case:
    shapes = [(batch, channels, side, side), (channels, channels, taps, taps)]
    multiply_adds = batch * (side * channels * taps) ** 2
    return _float_case(partial(F.conv2d, padding=taps // 2), form, [*shapes], multiply_adds)


def _gating(form: str, tokens: int, experts: int) -> Case:
    return _float_case(
        lambda x: x.softmax(-1).topk(8)[0],
        form,
        [(tokens, experts)],
        0,
        lambda x: torch_npu.npu_moe_gating_top_k_softmax(x, None, 8)[0],
    )


def _language_model(name: str, work: str, form: str, layers: int, width: int, tokens: int) -> Case:
    return models.language_case(name, work, DTYPES[form], layers, width, tokens)


def _resnet(work: str, form: str, batch: int, side: int) -> Case:
    return models.resnet_case(work, DTYPES[form], batch, side)


def _attention(mode: str, form: str, heads: int, queries: int, keys: int, width: int) -> Case:
    """`decode` has four query heads to a key head. `train` is causal, with the backward pass."""
    causal, train = mode in ("causal", "train"), mode == "train"
    key_heads = heads // 4 if mode == "decode" else heads
    shapes = [(1, heads, queries, width), *[(1, key_heads, keys, width)] * 2]
    host = [torch.randn(shape).to(DTYPES[form]) for shape in shapes]
    token = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to("npu")
    mask = {"atten_mask": token, "sparse_mode": 2} if causal else {}

    def fused(*inputs: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_fusion_attention(*inputs, heads, "BNSD", scale=width**-0.5, **mask)[0]

    def bind(attend: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Call:
        if not train:
            return partial(attend, *inputs)
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return lambda: torch.autograd.grad(attend(*leaves), leaves, inputs[0])[0]

    sdpa = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    peers = _float_peers(partial(bind, sdpa), *host)
    return Case(
        bind(fused, *(tensor.to("npu") for tensor in host)),
        peers,
        peers["PyTorch fp32"](),
        heads * queries * keys * width * (1 if causal else 2) * (3.5 if train else 1),
        host[0].dtype,
        2 * host[0].nbytes + 2 * host[1].nbytes,
    )


# A kernel's name, how to build a case of it, and each case's form and sizes.
_KERNELS: list[tuple[str, Callable[..., Case], list[str]]] = [
    (
        "quant_matmul_gelu",
        partial(_quant_matmul, True),
        [
            "nz 128x256x512",
            "nz 128x768x3072",
            "nz 512x1024x4096",
            "nz 2048x3072x12288",
            "nz 1x4096x4096",
            "nz 16x4096x11008",
            "nd 512x1024x4096",
            "int4 512x1024x4096",
            "int4 8x2048x2048",
            "int4 1x4096x11008",
        ],
    ),
    ("quant_matmul", partial(_quant_matmul, False), ["nz 512x1024x4096", "nz 1x4096x11008"]),
    (
        "weight_quant_batchmatmul",
        _weight_only,
        ["int8 1x4096x11008", "int8 8x4096x11008", "int4 1x4096x11008", "int4 8x4096x11008"],
    ),
    ("linear", _linear, ["fp32 512x768x3072", "bf16 512x768x3072", "bf16 1x4096x11008"]),
    (
        "transpose_batchmatmul",
        _transpose_batchmatmul,
        ["fp32 16x512x128x512", "bf16 128x32x512x128"],
    ),
    ("conv2d", _convolution, ["fp16 4x128x28x3", "fp32 4x128x28x3", "fp16 4x256x28x1"]),
    ("moe_gating_top_k_softmax", _gating, ["bf16 2048x256"]),
    (
        "attention",
        partial(_attention, "full"),
        ["fp32 4x2048x2048x128", "fp16 4x2048x2048x128", "bf16 96x512x512x64"],
    ),
    ("attention causal", partial(_attention, "causal"), ["bf16 8x2048x2048x128"]),
    ("attention decode", partial(_attention, "decode"), ["bf16 128x1x4096x128"]),
    (
        "attention train",
        partial(_attention, "train"),
        ["fp32 8x1024x1024x128", "bf16 2x1024x1024x128"],
    ),
    (
        "model llama",
        partial(_language_model, "llama", "forward"),
        ["bf16 8x576x256", "bf16 8x576x1"],
    ),
    ("model llama train", partial(_language_model, "llama", "train"), ["bf16 8x576x256"]),
    ("model llama compiled", partial(_language_model, "llama", "compiled"), ["bf16 8x576x256"]),
    ("model moe", partial(_language_model, "moe", "forward"), ["bf16 2x576x256"]),
    ("model bert", partial(_language_model, "bert", "forward"), ["fp32 3x768x256"]),
    ("model bert train", partial(_language_model, "bert", "train"), ["fp16 3x768x256"]),
    ("model resnet", partial(_resnet, "forward"), ["fp16 2x224"]),
    ("model resnet train", partial(_resnet, "train"), ["bf16 2x224"]),
]

CASES = [f"{kernel} {row}" for kernel, _, rows in _KERNELS for row in rows]
MODELS = [name for name in CASES if name.startswith("model ")]


def build(name: str) -> Case:
    """A case from its name, such as "linear fp32 8x64x64", which need not be among CASES."""
    kernel, form, sizes = name.rsplit(maxsplit=2)
    builder = next(builder for known, builder, _ in _KERNELS if known == kernel)
    torch.manual_seed(0)
    return builder(form, *map(int, sizes.split("x")))
