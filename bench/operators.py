"""Times PyTorch's operators in 16 bits on `npu`, beside float32 on the CPU.

`operators.py [WORD ...]` runs the cases whose group or name has one of the words. A figure is the
CPU's time divided by ours. The exit status is 1 if one is under 0.8.
"""

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import same_instructions  # noqa: F401
import torch
import torch.nn.functional as F

from foothill._cli.bench import timing

CLIFF = 0.8
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}

TOKENS, WIDTH = 512, 1024
ROWS = (TOKENS, WIDTH)
HEADS = (2, 256, 16, 64)
SCORES = (1, 8, 256, 256)
LOGITS = (32, 32000)
IMAGE = (2, 64, 56, 56)
VOLUME = (1, 32, 8, 32, 32)
SQUARE = (256, 256)

Function = Callable[..., Any]
# A shape stands for normal noise in the dtype under test. A tensor only changes its device.
Operand = tuple[int, ...] | torch.Tensor
Case = tuple[Any, ...]  # A function, and then its operands.


def below(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(0))


def on_heads(function: Function) -> Function:
    return lambda x, *rest: function(x.transpose(1, 2), *rest)


def on_channels_last(function: Function) -> Function:
    return lambda x, *rest: function(x.permute(0, 2, 3, 1), *rest)


def resized(mode: str) -> Function:
    return partial(F.interpolate, scale_factor=2, mode=mode)


def batch_norm(x: torch.Tensor, weight: torch.Tensor, training: bool) -> torch.Tensor:
    running = weight.detach()
    return F.batch_norm(x, running.clone(), running.abs(), weight, weight, training)


def cell(function: Function, gates: int) -> Case:
    def step(x: torch.Tensor, weight: torch.Tensor) -> Any:
        return function(x, (x, x) if gates == 4 else x, weight, weight)

    return step, (64, 512), (gates * 512, 512)


MASK = below(2, *ROWS).bool()
CHANNELS = (IMAGE[1],)
UNARY = (
    "abs neg exp expm1 log log1p sqrt rsqrt reciprocal sin cos tan atan erf tanh sigmoid floor "
    "round sign isnan isfinite nan_to_num"
)
ACTIVATIONS = (
    "relu relu6 leaky_relu silu gelu elu mish softplus hardswish hardsigmoid logsigmoid glu"
)
BINARY = "add sub mul div maximum atan2 remainder lt"
REDUCTIONS = "sum mean amax argmax var std logsumexp prod"

GROUPS: dict[str, dict[str, Case]] = {
    "unary": {name: (getattr(torch, name), ROWS) for name in UNARY.split()}
    | {
        "square": (lambda x: x**2, ROWS),
        "power": (lambda x: x**1.5, ROWS),
        "clamp": (lambda x: x.clamp(-1, 1), ROWS),
        "times a number": (lambda x: x * 0.125, ROWS),
        "plus a number": (lambda x: x + 1, ROWS),
        "over a number": (lambda x: x / 3, ROWS),
        "from a number": (lambda x: 1 - x, ROWS),
        "above a number": (lambda x: x > 0, ROWS),
    },
    "activation": {name: (getattr(F, name), ROWS) for name in ACTIVATIONS.split()}
    | {"prelu": (F.prelu, IMAGE, CHANNELS)},
    "binary": {name: (getattr(torch, name), ROWS, ROWS) for name in BINARY.split()}
    | {
        "addcmul": (torch.addcmul, ROWS, ROWS, ROWS),
        "addcdiv": (torch.addcdiv, ROWS, ROWS, ROWS),
        "lerp": (partial(torch.lerp, weight=0.1), ROWS, ROWS),
        "where": (lambda x, y, mask: x.where(mask, y), ROWS, ROWS, MASK),
        "masked_fill": (lambda x, mask: x.masked_fill(mask, -1e4), ROWS, MASK),
    },
    "strided": {
        "add a row": (torch.add, ROWS, (WIDTH,)),
        "mul by a column": (torch.mul, ROWS, (TOKENS, 1)),
        "add to channels": (torch.add, IMAGE, (*CHANNELS, 1, 1)),
        "mul heads": (on_heads(torch.mul), HEADS, (256, 64)),
        "neg half of heads": (on_heads(lambda x: -x[..., 32:]), HEADS),
        "add transposed": (lambda x, y: x.T + y, ROWS, ROWS[::-1]),
        "silu channels last": (on_channels_last(F.silu), IMAGE),
        "mul channels last": (on_channels_last(torch.mul), IMAGE, CHANNELS),
        "mul neighbours": (lambda x: x[:, ::2] * x[:, 1::2], ROWS),
    },
    "copy": {
        "clone": (torch.clone, ROWS),
        "to float32": (lambda x: x.detach().to(torch.float32, copy=True), ROWS),
        "from float32": (lambda x, y: y.to(x.dtype, copy=True), ROWS, torch.ones(ROWS)),
        "to int32": (torch.Tensor.int, ROWS),
        "from bool": (lambda x, mask: mask.to(x.dtype), ROWS, MASK),
        "heads": (on_heads(torch.Tensor.contiguous), HEADS),
        "transpose": (lambda x: x.T.contiguous(), ROWS),
        "channels last": (on_channels_last(torch.Tensor.contiguous), IMAGE),
        "cat rows": (lambda x: torch.cat([x, x]), ROWS),
        "cat halves": (on_heads(lambda x: torch.cat([x[..., 32:], x[..., :32]], -1)), HEADS),
        "stack neighbours": (lambda x: torch.stack([x, x], -1), ROWS),
        "repeat": (lambda x: x.repeat(2, 1), ROWS),
        "flip": (lambda x: x.flip(-1), ROWS),
        "roll": (lambda x: x.roll(3, -1), ROWS),
        "tril": (torch.tril, ROWS),
        "pixel_shuffle": (partial(F.pixel_shuffle, upscale_factor=2), IMAGE),
        "unfold": (partial(F.unfold, kernel_size=2, stride=2), IMAGE),
        "zeros_like": (torch.zeros_like, ROWS),
    }
    | {
        f"pad {mode}": (partial(F.pad, pad=(1, 1, 1, 1), mode=mode), IMAGE)
        for mode in ("constant", "reflect", "replicate")
    },
    "reduction": {
        f"{name} of {axis}": (partial(getattr(torch, name), dim=dim), ROWS)
        for name in REDUCTIONS.split()
        for axis, dim in (("rows", 1), ("columns", 0))
    }
    | {
        "sum of all": (torch.sum, ROWS),
        "max of all": (torch.max, ROWS),
        "sum of channels": (partial(torch.sum, dim=(0, 2, 3)), IMAGE),
        "max with indices": (partial(torch.max, dim=1), ROWS),
        "vector_norm of all": (torch.linalg.vector_norm, ROWS),
        "normalize": (F.normalize, ROWS),
        "cosine_similarity": (F.cosine_similarity, ROWS, ROWS),
        "cumsum": (partial(torch.cumsum, dim=1), ROWS),
        "sort": (torch.sort, (4, 32000)),
        "topk": (partial(torch.topk, k=50), LOGITS),
    },
    "norm": {
        "layer_norm": (lambda x, w: F.layer_norm(x, (WIDTH,), w, w), ROWS, (WIDTH,)),
        "rms_norm": (lambda x, w: F.rms_norm(x, (WIDTH,), w, 1e-6), ROWS, (WIDTH,)),
        "group_norm": (lambda x, w: F.group_norm(x, 32, w, w), IMAGE, CHANNELS),
        "batch_norm": (partial(batch_norm, training=False), IMAGE, CHANNELS),
        "batch_norm training": (partial(batch_norm, training=True), IMAGE, CHANNELS),
        "batch_norm of rows": (partial(batch_norm, training=True), ROWS, (WIDTH,)),
        "instance_norm": (F.instance_norm, IMAGE),
        "softmax": (partial(F.softmax, dim=-1), SCORES),
        "softmax of channels": (partial(F.softmax, dim=1), IMAGE),
        "log_softmax": (partial(F.log_softmax, dim=-1), LOGITS),
    },
    "loss": {
        "cross_entropy": (F.cross_entropy, LOGITS, below(LOGITS[1], LOGITS[0])),
        "mse_loss": (F.mse_loss, ROWS, ROWS),
        "l1_loss": (F.l1_loss, ROWS, ROWS),
        "smooth_l1_loss": (F.smooth_l1_loss, ROWS, ROWS),
        "logits loss": (F.binary_cross_entropy_with_logits, ROWS, ROWS),
    },
    "image": {
        "max_pool2d": (partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), IMAGE),
        "max_pool3d": (partial(F.max_pool3d, kernel_size=2), VOLUME),
        "avg_pool2d": (partial(F.avg_pool2d, kernel_size=2), IMAGE),
        "avg_pool3d": (partial(F.avg_pool3d, kernel_size=2), VOLUME),
        "global average": (partial(F.adaptive_avg_pool2d, output_size=1), IMAGE),
        "adaptive_avg_pool2d": (partial(F.adaptive_avg_pool2d, output_size=7), IMAGE),
        "adaptive_max_pool2d": (partial(F.adaptive_max_pool2d, output_size=7), IMAGE),
        "nearest": (resized("nearest"), IMAGE),
        "nearest 3d": (resized("nearest"), (1, 16, 4, 32, 32)),
        "bilinear": (resized("bilinear"), (2, 64, 28, 28)),
        "bicubic": (resized("bicubic"), (2, 16, 28, 28)),
        "trilinear": (resized("trilinear"), (1, 16, 4, 16, 16)),
        "grid_sample": (partial(F.grid_sample, align_corners=False), IMAGE, (2, 56, 56, 2)),
    },
    "indexing": {
        "embedding": (lambda w, i: F.embedding(i, w), (2048, WIDTH), below(2048, TOKENS)),
        "index": (lambda x, i: x[i], ROWS, below(TOKENS, TOKENS)),
        "index_select": (lambda x, i: x.index_select(1, i), ROWS, below(WIDTH, 256)),
        "index_add": (lambda x, i: x.index_add(0, i, x), ROWS, below(TOKENS, TOKENS)),
        "index_put": (lambda x, i: x.index_put((i,), x), ROWS, below(TOKENS, TOKENS)),
        "gather": (lambda x, i: x.gather(1, i), ROWS, below(WIDTH, TOKENS, 256)),
        "scatter_add": (lambda x, i: x.scatter_add(1, i, x), ROWS, below(WIDTH, *ROWS)),
    },
    "random": {
        "rand_like": (torch.rand_like, ROWS),
        "randn_like": (torch.randn_like, ROWS),
        "dropout": (partial(F.dropout, p=0.1), ROWS),
        "multinomial": (lambda x: x.abs().multinomial(1), (4, 32000)),
    },
    "product": {
        "linear": (F.linear, (128, WIDTH), ROWS),
        "mv": (torch.mv, ROWS, (WIDTH,)),
        "dot": (torch.dot, (TOKENS * WIDTH,), (TOKENS * WIDTH,)),
        "outer": (torch.outer, (TOKENS,), (WIDTH,)),
        "conv2d": (partial(F.conv2d, padding=1), (1, 64, 28, 28), (64, 64, 3, 3)),
        "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (1, 4, 256, 64)),
        "lstm_cell": cell(torch.lstm_cell, 4),
        "gru_cell": cell(torch.gru_cell, 3),
        "cdist": (torch.cdist, SQUARE, SQUARE),
        "solve_triangular": (partial(torch.linalg.solve_triangular, upper=True), SQUARE, SQUARE),
        "rfft": (lambda x: torch.fft.rfft(x.float()).real, ROWS),
    },
}
OPTIMIZERS: dict[str, Function] = {
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, eps=1e-4),
    "AdamW foreach": partial(torch.optim.AdamW, eps=1e-4, foreach=True),
    "AdamW fused": partial(torch.optim.AdamW, eps=1e-4, fused=True),
}


def placed(operand: Operand, device: str, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(operand, torch.Tensor):
        return operand.to(device)
    noise = torch.randn(operand, generator=torch.Generator().manual_seed(len(operand)))
    return noise.to(device, dtype)


def forward(case: Case, device: str, dtype: torch.dtype) -> timing.Call:
    function, *operands = case
    return partial(function, *(placed(operand, device, dtype) for operand in operands))


def backward(case: Case, device: str, dtype: torch.dtype) -> timing.Call | None:
    function, *operands = case
    inputs = [placed(x, device, dtype).requires_grad_(isinstance(x, tuple)) for x in operands]
    out = function(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    if not out.requires_grad:
        return None
    leaves = [x for x in inputs if x.requires_grad]
    dy = placed(tuple(out.shape), device, out.dtype)
    return partial(torch.autograd.grad, out, leaves, dy, retain_graph=True, allow_unused=True)


def step(optimizer: Function, device: str, dtype: torch.dtype) -> timing.Call:
    parameters = [placed(shape, device, dtype) for shape in (ROWS, (WIDTH,))]
    for parameter in parameters:
        parameter.grad = parameter.clone()
    return optimizer(parameters).step


def rows() -> dict[str, Callable[[str, torch.dtype], timing.Call | None]]:
    passes = {"": forward, ", backward": backward}
    return {
        f"{group}: {name}{suffix}": partial(build, case)
        for group, cases in GROUPS.items()
        for name, case in cases.items()
        for suffix, build in passes.items()
    } | {f"optimizer: {name}": partial(step, make) for name, make in OPTIMIZERS.items()}


def main(words: list[str], rounds: int) -> int:
    chosen = {name: row for name, row in rows().items() if any(word in name for word in words)}
    if not chosen:
        sys.exit(f"no case has one of these words: {', '.join(words)}")
    print(f"{'':44}{'CPU, µs':>10}{''.join(f'{name:>10}' for name in DTYPES)}")
    ratios = []
    for name, build in chosen.items():
        calls = {label: build("npu", dtype) for label, dtype in DTYPES.items()}
        calls["cpu"] = build("cpu", torch.float32)
        if calls["cpu"] is None:
            continue
        times = timing.interleaved({label: call for label, call in calls.items() if call}, rounds)
        row = [timing.speedup(times[label], times["cpu"]) for label in DTYPES]
        figures = "".join(f"{ratio:10.2f}" for ratio in row)
        verdict = "  cliff" if min(row) < CLIFF else ""
        print(f"{name:44}{statistics.median(times['cpu']) * 1e6:10.0f}{figures}{verdict}")
        ratios += row
    cliffs = sum(ratio < CLIFF for ratio in ratios)
    mean = statistics.geometric_mean(ratios)
    print(f"{cliffs} of {len(ratios)} under {CLIFF}; mean {mean:.2f}, worst {min(ratios):.2f}")
    return int(cliffs > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], metavar="WORD")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.exit(main(options.words, options.rounds))
