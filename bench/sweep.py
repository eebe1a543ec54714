"""Looks for cliffs away from the usual sizes: `sweep.py [GROUP ...]`.

The groups of sizes print the rows of `foothill bench`. `mx` compares MX with float32, `threads` all
threads with one, and `growth` a size with ten times its work. `tiny` times calls that are
all overhead.
"""

import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch_npu

from foothill._cli.bench import report, timing
from foothill._cli.bench.cases import build
from foothill._cli.bench.measure import measure

ROUNDS = 3
MATMULS = ["quant_matmul nz", "linear fp32"]


def cases(kernels: list[str], *sizes: str) -> list[str]:
    return [f"{kernel} {size}" for kernel in kernels for size in sizes]


SIZES = {
    "ragged": cases(MATMULS, "67x131x257", "251x509x1021", "509x1021x97", "2048x384x384"),
    "rows": cases(MATMULS, *(f"{rows}x2048x2048" for rows in (2, 3, 4, 5, 7, 8, 13, 17, 31, 49))),
    "deep": cases(MATMULS, "1x16384x1024", "8x16384x1024", "128x16411x512"),
    "uncached": cases(MATMULS, "1x4096x24576", "8x4096x24576", "64x4096x24576"),
    "int4": cases(["quant_matmul_gelu int4"], *(f"{rows}x2048x2048" for rows in (4, 8, 16, 32))),
    "weight-only": cases(
        ["weight_quant_batchmatmul int8", "weight_quant_batchmatmul int4"],
        *(f"{rows}x4096x4096" for rows in (4, 5, 8)),
    ),
    "widths": cases(["attention fp32"], *(f"4x512x512x{width}" for width in (40, 64, 80, 256))),
    "short": cases(
        ["attention fp32"], "256x16x16x64", "256x64x64x32", "96x77x77x64", "8x4096x77x40"
    ),
}


def sweep(names: list[str]) -> None:
    for name in names:
        print(report.row(measure(name, build(name), ROUNDS)), flush=True)


def threads() -> None:
    most = torch.get_num_threads()

    def on(count: int, call: Callable[[], object]) -> None:
        torch.set_num_threads(count)
        call()

    names = cases(MATMULS, "512x1024x4096")
    for name in names + cases(["attention bf16", "attention train bf16"], "4x1024x1024x128"):
        call = build(name).ours
        times = timing.interleaved({"one": partial(on, 1, call), "all": partial(on, most, call)}, 9)
        print(f"{name:44}{timing.speedup(times['all'], times['one']):6.2f}x on {most} threads")


def mx() -> None:
    """MX matmul of one row, against the same weights in float32."""
    if "950" not in torch.get_device_module("npu").get_device_name():
        print("mx needs FOOTHILL_CHIP=Ascend950PR")
        return
    k = n = 4096
    x, weight = torch.randn(1, k), torch.randn(n, k)
    (x1, row_scale), (x2, scale) = (
        torch_npu.npu_dynamic_mx_quant(t.bfloat16().npu(), dst_type=torch.float8_e4m3fn)
        for t in (x, weight)
    )
    calls = {
        "mx": partial(
            torch_npu.npu_quant_matmul,
            x1,
            x2.T,
            scale.transpose(0, 1),
            pertoken_scale=row_scale,
            scale_dtype=torch_npu.float8_e8m0fnu,
            pertoken_scale_dtype=torch_npu.float8_e8m0fnu,
            output_dtype=torch.bfloat16,
            group_sizes=[1, 1, 32],
        ),
        "linear": partial(torch.nn.functional.linear, x.npu(), weight.npu()),
    }
    times = timing.interleaved(calls, 9)
    ratio = timing.speedup(times["mx"], times["linear"])
    print(f"{f'quant_matmul mx 1x{k}x{n}':44}{ratio:6.2f}x float32 linear")


def peak_growth(call: Callable[[], object]) -> int:
    """The most bytes that the process holds during a call, beyond those it began with."""

    def status(field: str) -> int:
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

    torch.npu.empty_cache()
    with open("/proc/self/clear_refs", "w") as marks:
        marks.write("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def growth() -> None:
    pairs = [
        (kernel, "256x1024x1024", larger)
        for kernel in MATMULS
        for larger in ("2560x1024x1024", "256x10240x1024", "256x1024x10240")
    ]
    pairs += [
        ("attention fp32", "2x512x1024x128", f"2x{size}x128") for size in ("5120x1024", "512x10240")
    ]
    for kernel, *sizes in pairs:
        calls = {size: build(f"{kernel} {size}").ours for size in sizes}
        memory = " to ".join(f"{peak_growth(call) / 2**20:.1f}" for call in calls.values())
        ratio = timing.speedup(*timing.interleaved(calls, 5).values())
        print(f"{kernel:16} {' to '.join(sizes):34}{ratio:5.1f} times as long, {memory} MiB")


def tiny() -> None:
    x, ones = torch.randn(1, 64).half().npu(), torch.ones(64).npu()
    codes, scale = torch_npu.npu_dynamic_quant(x)
    weight = torch_npu.npu_format_cast(torch.ones(64, 64, dtype=torch.int8).npu(), 29)
    query = x.view(1, 1, 4, 16)
    calls = {
        "npu_dynamic_quant": partial(torch_npu.npu_dynamic_quant, x),
        "npu_quant_matmul_gelu": partial(
            torch_npu.npu_quant_matmul_gelu, codes, weight, scale, ones
        ),
        "npu_rms_norm": partial(torch_npu.npu_rms_norm, x, x[0]),
        "npu_swiglu": partial(torch_npu.npu_swiglu, x),
        "npu_rotary_mul": partial(torch_npu.npu_rotary_mul, query, query, query),
        "npu_fusion_attention": partial(torch_npu.npu_fusion_attention, *[query] * 3, 1, "BNSD"),
        "mm": partial(torch.mm, x, weight.half()),
        "add": partial(torch.add, x, x),
    }
    for name, seconds in timing.interleaved(calls, 9).items():
        print(f"{name:44}{statistics.median(seconds) * 1e6:6.2f} µs")


GROUPS = {name: partial(sweep, names) for name, names in SIZES.items()}
GROUPS |= {"mx": mx, "threads": threads, "growth": growth, "tiny": tiny}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(GROUPS)}")
    warnings.simplefilter("ignore")
    print(report.heading())
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
