"""Times a model on the npu beside the unmodified one on the CPU."""

import copy
import statistics
import time
from collections.abc import Callable

import torch

Run = Callable[[], object]


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    torch.npu.synchronize()
    return time.perf_counter() - start


def in_fastest_dtype(
    model: torch.nn.Module, probe: Callable[[torch.nn.Module], object]
) -> torch.nn.Module:
    """A copy of `model` in the float type that runs `probe` fastest on this CPU."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    copies = [copy.deepcopy(model).to(dtype) for dtype in dtypes]
    return min(copies, key=lambda one: min(seconds(lambda: probe(one)) for _ in range(2)))


def race(runs: dict[str, Run], rounds: int) -> None:
    """Prints each run's time, and its speed-up over the first. They take turns, as clocks drift."""
    times = list(
        zip(*([seconds(run) for run in runs.values()] for _ in range(rounds)), strict=True)
    )
    for name, own in zip(runs, times, strict=True):
        speedup = statistics.median(a / b for a, b in zip(times[0], own, strict=True))
        print(f"{name:28} {statistics.median(own) * 1e3:8.0f} ms {speedup:6.2f}x")
