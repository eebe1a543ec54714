"""The results as a table, as JSON and as a chart."""

import dataclasses
import json
import math
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from xml.sax.saxutils import escape

import torch

from foothill import _C
from foothill._cli.bench.measure import Result


def _machine() -> dict[str, str | int]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "tier": _C.current_tier(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def _machine_line() -> str:
    return "{cpu}, tier {tier}, {threads} threads, PyTorch {torch}".format_map(_machine())


def heading() -> str:
    columns = f"{'Case':44}{'ms':>10}  {'Of the ceiling':15}{'Speed-up':>9}  Fastest peer"
    return f"{_machine_line()}\n\n{columns}"


def row(result: Result) -> str:
    share = f"{result.share_of_ceiling:4.0%} {result.bound}"
    notes = " (inexact)" * (not result.peer_is_right) + "  WRONG RESULT" * (not result.is_right)
    figures = f"{result.seconds * 1e3:10.3f}  {share:15}{result.speedup:8.2f}x"
    return f"{result.name:44}{figures}  {result.peer}{notes}"


def summary(results: Sequence[Result]) -> str:
    mean = statistics.geometric_mean(result.speedup for result in results)
    return f"\nGeometric mean of the speed-ups: {mean:.2f}x"


def as_json(results: Sequence[Result]) -> str:
    rows = [dataclasses.asdict(result) for result in results]
    return json.dumps({"version": 1, "machine": _machine(), "results": rows}, indent=2) + "\n"


def as_svg(results: Sequence[Result]) -> str:
    """Bars on a logarithmic axis, to the right of 1 for a win and to the left for a loss."""
    top, step, origin, octave = 44, 18, 380, 60
    height = top + step * len(results) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22">Speed-up over the fastest peer: {escape(_machine_line())}</text>',
    ]
    for i, result in enumerate(results):
        y, length = top + step * i, octave * min(max(math.log2(result.speedup), -1), 5)
        peer = result.peer + ", inexact" * (not result.peer_is_right)
        parts += [
            f'<text x="10" y="{y + 11}">{escape(result.name)}</text>',
            f'<rect x="{origin + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}" '
            f'height="13" fill="{"#2a7f62" if length >= 0 else "#b5482f"}"/>',
            f'<text x="{origin + max(length, 0) + 5:.0f}" y="{y + 11}">'
            f"{result.speedup:.2f}x {escape(peer)}</text>",
        ]
    parts.append(f'<path d="M{origin} {top - 4}V{height - 8}" stroke="black"/></svg>\n')
    return "\n".join(parts)


class Progress:
    """A bar below the rows so far. Only a terminal gets it."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0

    def start(self, name: str) -> None:
        filled = 20 * self._done // self._total
        self._show(f"[{'#' * filled:20}] {self._done}/{self._total} {name}")

    def finish(self, line: str) -> None:
        self._done += 1
        self.close()
        print(line, flush=True)

    def close(self) -> None:
        self._show("")

    def _show(self, text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
