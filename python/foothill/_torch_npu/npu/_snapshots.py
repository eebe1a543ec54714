"""Memory snapshots, in the form that PyTorch's memory viewer reads."""

import os
import pickle
import sys
from typing import Any

from foothill import _C
from foothill._support import files
from foothill._torch_npu.npu.utils import Device

_SMALL_POOL_LIMIT = 1 << 20
_LEVELS = (None, False, True, "state", "alloc", "all")


def _record_memory_history(
    enabled: str | bool | None = "all",
    context: str | None = "all",
    stacks: str = "all",
    max_entries: int = sys.maxsize,
    device: Device = None,
) -> None:
    """Records on every device, as upstream does. The frames are Python's, whatever `stacks` is."""
    for name, value, choices in (
        ("enabled", enabled, _LEVELS),
        ("context", context, _LEVELS),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in choices:
            raise ValueError(
                f"_record_memory_history: {name} must be one of {choices}, but got {value!r}"
            )
    events = max_entries if enabled and enabled != "state" else 0
    _C.record_memory_history(bool(enabled), bool(context), events)


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """One segment for each block of the allocator, which never splits them."""
    segments = _snapshot()["segments"]
    return [s for s in segments if mempool_id is None or s["segment_pool_id"] == tuple(mempool_id)]


def _snapshot(device: Device = None) -> dict[str, Any]:
    """The state of every device, as upstream gives it whatever `device` is."""
    events, frames_by_address = _C.memory_history()
    segments = [
        {
            "device": index,
            "address": address,
            "total_size": size,
            "allocated_size": size * in_use,
            "active_size": size * in_use,
            "requested_size": requested * in_use,
            "stream": 0,
            "segment_type": "small" if size <= _SMALL_POOL_LIMIT else "large",
            "segment_pool_id": (0, arena),
            "is_expandable": False,
            "frames": [],
            "blocks": [
                {
                    "address": address,
                    "size": size,
                    "requested_size": requested * in_use,
                    "state": "active_allocated" if in_use else "inactive",
                    "frames": frames_by_address.get(address, []),
                }
            ],
        }
        for index, address, size, requested, in_use, arena in sorted(_C.memory_blocks())
    ]
    traces: list[list[dict[str, Any]]] = [[] for _ in range(_C.device_count())]
    for index, address, size, live, time_us, frames in events:
        event = {"addr": address, "size": size, "stream": 0, "time_us": time_us, "frames": frames}
        for action in ("alloc",) if live else ("free_requested", "free_completed"):
            traces[index].append({"action": action} | event)
    return {"segments": segments, "device_traces": traces}


def _dump_snapshot(filename: str | os.PathLike[str] = "dump_snapshot.pickle") -> None:
    files.write_whole(filename, pickle.dumps(_snapshot()))
