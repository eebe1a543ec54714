"""What decides the number of threads. Nothing here imports torch."""

import os

from foothill._support import settings

_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def deciding_variable() -> str | None:
    # PyTorch prefers the first to the second.
    return next(filter(settings.read, ("MKL_NUM_THREADS", "OMP_NUM_THREADS")), None)


def most_under(quota: int) -> int:
    """How many threads can run at once under a quota of that many CPUs."""
    # OpenMP has then pinned this thread, whose mask says nothing of the others'.
    if any(settings.read(name).lower() not in ("", "false") for name in _PINNING):
        return quota
    return min(quota, len(os.sched_getaffinity(0)))
