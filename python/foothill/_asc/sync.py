"""Flags and barriers."""

from foothill._asc.arguments import instance, integer
from foothill._asc.blocks import core, current_block
from foothill._asc.enums import HardEvent, PipeID


def _flag(function: str, event: HardEvent, event_id: int) -> tuple[str, str, int]:
    setter, waiter = instance(function, "event", event, HardEvent).name.split("_")
    return setter, waiter, integer(function, "event_id", event_id)


def set_flag(event: HardEvent, event_id: int = 0) -> None:
    core("set_flag").set_flag(*_flag("set_flag", event, event_id))


def wait_flag(event: HardEvent, event_id: int = 0) -> None:
    core("wait_flag").wait_flag(*_flag("wait_flag", event, event_id))


def pipe_barrier(pipe: PipeID) -> None:
    name = instance("pipe_barrier", "pipe", pipe, PipeID).name
    core("pipe_barrier").pipe_barrier(name.removeprefix("PIPE_"))


def sync_all() -> None:
    """Waits until every block is here, and all their pipes have drained."""
    block = current_block("sync_all")
    block.grid.barrier(block)
