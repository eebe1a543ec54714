"""Checking and timing one case."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from foothill import _C
from foothill._cli.bench import timing

Call = Callable[[], torch.Tensor]


@dataclass
class Case:
    ours: Call
    peers: dict[str, Call]
    expected: torch.Tensor
    multiply_adds: float
    dtype: torch.dtype  # Of the operands of the multiply-adds.
    size: int  # Bytes that must be read and written.
    # Enough for bfloat16 and for rounding to int8. The tests are far stricter.
    most_error: float = 2e-2

    def is_right(self, call: Call) -> bool:
        expected = self.expected.detach().float()
        difference = call().detach().cpu().float().reshape(expected.shape) - expected
        return bool(difference.norm() < self.most_error * expected.norm())


@dataclass
class Result:
    name: str
    seconds: float
    is_right: bool
    peer: str
    peer_is_right: bool
    speedup: float
    bound: str
    share_of_ceiling: float


def contenders(peers: dict[str, Call]) -> dict[str, Call]:
    """Leaves out peers that have fallen back to a reference kernel."""
    seconds = {}
    for name, call in peers.items():
        call()
        start = time.perf_counter()
        call()
        seconds[name] = time.perf_counter() - start
    return {name: peers[name] for name in peers if seconds[name] < 4 * min(seconds.values()) + 1e-3}


def _least_seconds(case: Case) -> dict[str, float]:
    return {
        "compute": case.multiply_adds / _C.multiply_ceiling(case.dtype),
        "memory": case.size / _C.read_ceiling(max(case.size, 1 << 20)),
    }


def measure(name: str, case: Case, rounds: int) -> Result:
    peers = contenders(case.peers)
    before = _least_seconds(case)
    times = timing.interleaved({"": case.ours, **peers}, rounds)
    peer = min(peers, key=lambda name: statistics.median(times[name]))
    seconds = statistics.median(times[""])
    # One reading can fall in a slow spell of a shared machine.
    least = {bound: min(time, before[bound]) for bound, time in _least_seconds(case).items()}
    bound = max(least, key=least.__getitem__)
    return Result(
        name=name,
        seconds=seconds,
        is_right=case.is_right(case.ours),
        peer=peer,
        peer_is_right=case.is_right(peers[peer]),
        speedup=timing.speedup(times[""], times[peer]),
        bound=bound,
        share_of_ceiling=least[bound] / seconds,
    )
