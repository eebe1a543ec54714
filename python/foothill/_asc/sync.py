"""Flags and barriers."""

import sys
from types import TracebackType

from foothill._asc.arguments import instance, integer
from foothill._asc.blocks import core, current_block
from foothill._asc.enums import HardEvent, PipeID


def _flag(function: str, event: HardEvent, event_id: int) -> tuple[str, str, int]:
    setter, waiter = instance(function, "event", event, HardEvent).name.split("_")
    return setter, waiter, integer(function, "event_id", event_id)


def set_flag(event: HardEvent, event_id: int = 0) -> None:
    core("set_flag").set_flag(*_flag("set_flag", event, event_id))


def wait_flag(event: HardEvent, event_id: int = 0) -> None:
    block = current_block("wait_flag")
    if not block.core.wait_flag(*_flag("wait_flag", event, event_id)):
        caller = sys._getframe(1)
        site = caller.f_code.co_filename, caller.f_lineno
        block.early_waits[site] = TracebackType(None, caller, caller.f_lasti, caller.f_lineno)


def pipe_barrier(pipe: PipeID) -> None:
    name = instance("pipe_barrier", "pipe", pipe, PipeID).name
    core("pipe_barrier").pipe_barrier(name.removeprefix("PIPE_"))


def sync_all() -> None:
    """Waits until every block is here, and all their pipes have drained."""
    block = current_block("sync_all")
    block.grid.barrier(block)
