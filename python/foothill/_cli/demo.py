"""`foothill demo`: a quantised feed-forward layer, in ordinary torch_npu code."""

import statistics

import torch
import torch.nn.functional as F
import torch_npu

from foothill import _C
from foothill._cli.bench import timing

TOKENS, WIDTH, HIDDEN = 128, 768, 3072


def quantize_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A linear layer's weight as int8 (in, out) in the NZ format, and a scale for each output."""
    codes, scale = torch_npu.npu_dynamic_quant(weight.half().to("npu"))
    return torch_npu.npu_format_cast(codes.T.contiguous(), torch_npu.Format.FRACTAL_NZ), scale


class QuantizedFeedForward(torch.nn.Module):
    def __init__(self, up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.up, self.up_scale = quantize_weight(up)
        self.down, self.down_scale = quantize_weight(down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, scale = torch_npu.npu_dynamic_quant(x)
        hidden = torch_npu.npu_quant_matmul_gelu(codes, self.up, scale, self.up_scale)
        codes, scale = torch_npu.npu_dynamic_quant(hidden)
        return torch_npu.npu_quant_matmul(
            codes, self.down, self.down_scale, pertoken_scale=scale, output_dtype=torch.float16
        )


def feed_forward(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return F.linear(F.gelu(F.linear(x, up)), down)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.cpu().double() - exact).norm() / exact.norm())


def kernel_error(layer: QuantizedFeedForward, x: torch.Tensor) -> float:
    """Of the fused matmul and GELU, against float64 arithmetic on the same integers."""
    codes, scale = torch_npu.npu_dynamic_quant(x)
    a, b, rows, columns = (t.cpu().double() for t in (codes, layer.up, scale, layer.up_scale))
    hidden = torch_npu.npu_quant_matmul_gelu(codes, layer.up, scale, layer.up_scale)
    return relative_error(hidden, F.gelu(a @ b * rows[:, None] * columns))


def main() -> int:
    torch.manual_seed(0)
    x = torch.randn(TOKENS, WIDTH).half()
    up, down = torch.randn(HIDDEN, WIDTH) / WIDTH**0.5, torch.randn(WIDTH, HIDDEN) / HIDDEN**0.5
    layer, x_npu = QuantizedFeedForward(up, down), x.to("npu")
    exact = feed_forward(x.double(), up.double(), down.double())

    print(f"A feed-forward layer, {WIDTH} -> {HIDDEN} -> {WIDTH}, on {TOKENS} tokens, in W8A8")
    print(f"Device: npu:0, an emulated {torch_npu.npu.get_device_name(0)}")
    print(f"ISA tier: {_C.current_tier()}, on {torch.get_num_threads()} threads")
    print("\nRelative error against float64")
    for name, error, cause in [
        ("npu_quant_matmul_gelu", kernel_error(layer, x_npu), "its float16 output"),
        ("the whole layer", relative_error(layer(x_npu), exact), "quantising to int8"),
    ]:
        print(f"  {name:24}{error:11.1e}   from {cause}")

    single = x.float(), up, down
    brain = [tensor.bfloat16() for tensor in single]
    times = timing.interleaved(
        {
            "Foothill, int8": lambda: layer(x_npu),
            "PyTorch CPU, float32": lambda: feed_forward(*single),
            "PyTorch CPU, bfloat16": lambda: feed_forward(*brain),
        },
        rounds=7,
    )
    print("\nTime per call")
    ours = times["Foothill, int8"]
    for name, seconds in times.items():
        ratio = "" if seconds is ours else f"   {timing.speedup(ours, seconds):.1f} times as long"
        print(f"  {name:24}{statistics.median(seconds) * 1e3:8.2f} ms{ratio}")
    return 0
