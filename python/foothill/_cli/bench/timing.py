"""Timing calls against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]

_ROUND_SECONDS = 0.02


def _seconds(call: Call, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def interleaved(calls: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
    """Seconds per call in each round. The calls take turns, so that a drift affects all alike."""
    for call in calls.values():
        call()
    repeats = {
        name: max(1, int(_ROUND_SECONDS / _seconds(call, 1))) for name, call in calls.items()
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(_seconds(call, repeats[name]))
    return times


def speedup(ours: list[float], theirs: list[float]) -> float:
    """The median, over the rounds, of their time divided by ours."""
    return statistics.median(other / own for own, other in zip(ours, theirs, strict=True))
