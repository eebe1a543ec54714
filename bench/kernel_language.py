"""Times the example kernels with checks on and off, and fails if the matmul misses its target."""

import runpy
import statistics
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch

from foothill import _C

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MATMUL_TARGET_MS = 100
RUNS = 15


def milliseconds(call: Callable[[], object], checks: str) -> float:
    _C.use_checks(checks)
    call()
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=RUNS))


def measure(example: str, shape: str, *arguments: torch.Tensor) -> float:
    """Prints a row, and returns the time with checks on. That includes tiling and allocation."""
    function = runpy.run_path(str(EXAMPLES / f"{example}.py"))[example]
    on, off = (milliseconds(lambda: function(*arguments), level) for level in ("strict", "off"))
    print(f"{example:<20}{shape:<16}{on:>10.1f}{off:>12.1f}")
    return on


def main() -> int:
    print(f"{'median ms':<20}{'shape':<16}{'checks on':>10}{'checks off':>12}")
    with torch.device("npu"):
        vectors, scores = torch.randn(2, 1 << 20), torch.randn(256, 1024)
        a, b, bias = torch.randn(1024, 256).half(), torch.randn(256, 640).half(), torch.randn(640)
    measure("vector_add", "1048576", *vectors)
    measure("softmax", "256x1024", scores)
    if measure("matmul_leaky_relu", "1024x256x640", a, b, bias) < MATMUL_TARGET_MS:
        return 0
    print(f"The matmul misses its target of {MATMUL_TARGET_MS} ms with checks on.")
    return 1


if __name__ == "__main__":
    sys.exit(main())
