"""Upstream's marks and ranges. They appear in a profile as PyTorch's own annotations do."""

import itertools

import torch
from torch.autograd.profiler import record_function

_ids = itertools.count(1)
_open_ranges: dict[int, record_function] = {}


class mstx:
    """Work runs at once, so a range is the same on every stream."""

    @staticmethod
    def mstx_range(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> record_function:
        """A decorator."""
        return record_function(message if domain == "default" else f"{domain}: {message}")

    @staticmethod
    def mark(message: str, stream: torch.Stream | None = None, domain: str = "default") -> None:
        mstx.range_end(mstx.range_start(message, stream, domain))

    @staticmethod
    def range_start(
        message: str, stream: torch.Stream | None = None, domain: str = "default"
    ) -> int:
        range_id = next(_ids)
        _open_ranges[range_id] = mstx.mstx_range(message, stream, domain).__enter__()
        return range_id

    @staticmethod
    def range_end(range_id: int, domain: str = "default") -> None:
        """As upstream does, passes over a range that is not open."""
        if annotation := _open_ranges.pop(range_id, None):
            annotation.__exit__(None, None, None)
