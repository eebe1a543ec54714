"""Runs the blocks of a launch one at a time, always in the same order.

They run on the caller's thread until one has to wait for the others. That one keeps its thread,
and the rest go on in a new one.
"""

import contextvars
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from types import TracebackType
from typing import Any

from foothill import _C
from foothill._asc.polling import LoopWatch
from foothill._hazards import checks
from foothill._hazards.finding import Finding

FRONT_END = os.path.dirname(__file__) + os.sep

# How many seconds another thread of the program is given to write what stuck blocks poll for.
_PATIENCE = 10.0

_REMEDIES = {
    "out of bounds": "Check the offset and the count, above all of the last tile.",
    "on-chip overflow": "Use smaller tiles or fewer buffers.",
    "misaligned": "Keep addresses and counts to whole 32-byte blocks.",
    "unwritten memory": "Fill the tensor before reading it.",
    "missing wait": "Order the two pipes with a queue, or with set_flag and wait_flag.",
    "unpaired flag": "Wait for each flag once, and turn atomic modes off before the end.",
    "queue misuse": "Take each tensor through alloc_tensor, enque, deque and free_tensor in turn.",
    "race between blocks": "Give each block its own addresses, or put sync_all between them.",
    "deadlock": "See that something sets, fills or reaches what the block waits for.",
}


class _Cancelled(BaseException):
    """Unwinds a block once another has failed."""


class Block:
    def __init__(self, grid: "Grid", index: int) -> None:
        self.grid = grid
        self.index = index
        self.core = _C.aicore.Core(grid.machine, index)
        self.watch = LoopWatch(grid.machine, self.core, FRONT_END)
        # A wait_flag is known to be in vain only later, but the traceback should end on it.
        self.early_waits: dict[tuple[str, int], TracebackType] = {}
        # A semaphore that Ctrl-C cannot leave half changed.
        self.turn: SimpleQueue[None] = SimpleQueue()


class _ThreadState(threading.local):
    block: Block | None = None


_thread = _ThreadState()


def in_kernel() -> bool:
    return _thread.block is not None


def current_block(function: str) -> Block:
    block = _thread.block
    if block is None:
        raise RuntimeError(f"{function} can be called only in a running kernel")
    if block.grid.failure is not None:
        raise _Cancelled
    return block


def core(function: str) -> Any:
    return current_block(function).core


def _report(kernel: str, message: str, filename: str, line: int, fatal: bool) -> None:
    remedy = _REMEDIES[message.partition(" in kernel ")[0]]
    finding = Finding("kernel", kernel, message, remedy, filename, line, 1)
    if fatal:
        checks.record(finding)
        wait = current_block("report").early_waits.get((filename, line))
        raise checks.HazardError(message).with_traceback(wait)
    checks.report(finding, message)


class Grid:
    """The blocks of one launch."""

    def __init__(self, kernel: str, count: int) -> None:
        report = functools.partial(_report, kernel)
        self.machine = _C.aicore.Launch(kernel, count, FRONT_END, report, self._pause)
        self.count = count
        self.failure: BaseException | None = None
        self._kernel = kernel
        self._started = 0
        self._ended: int | None = None
        self._ready: deque[Block] = deque()
        self._at_barrier: list[Block] = []
        self._suspended: set[Block] = set()
        self._threads: list[threading.Thread] = []
        self._stuck_since: float | None = None

    def run(self, body: Callable[[], None]) -> None:
        """Calls `body` as each block, and leaves the first exception in `failure`."""
        self._body = body
        self._work()
        try:
            self._join()
        except BaseException as interrupt:
            self._fail(interrupt)
            self._join()

    def barrier(self, block: Block) -> None:
        block.core.arrive()
        self._at_barrier.append(block)
        if len(self._at_barrier) == self.count:
            self.machine.next_phase()
            self._ready.extend(sorted(self._at_barrier, key=lambda waiter: waiter.index))
            self._at_barrier.clear()
        self._suspend(block)
        if block in self._at_barrier:
            assert self._ended is not None  # Only a block that has ended can fail to arrive.
            block.core.give_up(self._ended)

    def _pause(self) -> None:
        block = current_block("pause")
        self._ready.append(block)
        if self._is_deadlocked():
            block.core.give_up_polling()
        self._suspend(block)
        block.watch.begin_turn(Grid._work.__code__)

    def _is_deadlocked(self) -> bool:
        if self._can_start() or not all(block.watch.is_stuck() for block in self._ready):
            self._stuck_since = None
            return False
        if threading.active_count() == 1 + sum(thread.is_alive() for thread in self._threads):
            return True
        self._stuck_since = self._stuck_since or time.monotonic()
        return time.monotonic() - self._stuck_since >= _PATIENCE

    def _can_start(self) -> bool:
        # As on a chip, a block that waits keeps its core.
        waiting = len(self._ready) + len(self._at_barrier)
        return self._started < self.count and waiting < _C.current_chip().vector_cores

    def _suspend(self, block: Block) -> None:
        block.watch.end_turn()
        # Ctrl-C can fail the launch from the caller's thread at any moment, so a block is listed
        # before it looks for a failure.
        self._suspended.add(block)
        self._pass_on()
        if self.failure is None:
            block.turn.get()
        self._suspended.remove(block)
        if self.failure is not None:
            raise _Cancelled

    def _pass_on(self) -> None:
        if self.failure is not None:
            return
        if self._can_start():
            context = contextvars.copy_context()
            thread = threading.Thread(
                target=context.run, args=(self._work_traced, sys.gettrace()), daemon=True
            )
            self._threads.append(thread)
            thread.start()
        elif self._ready:
            self._ready.popleft().turn.put(None)
        elif self._at_barrier:
            self._at_barrier[0].turn.put(None)  # It finds that the barrier is still shut.

    def _work_traced(self, tracer: Any) -> None:
        # A debugger's breakpoints are known only to the trace function of the thread that set them.
        if sys.gettrace() is None:
            sys.settrace(tracer)
        self._work()

    def _work(self) -> None:
        index = self._started
        try:
            while self._started < self.count and self.failure is None:
                index = self._started
                self._started += 1
                _thread.block = block = Block(self, index)
                try:
                    self._body()
                finally:
                    block.watch.end_turn()
                block.core.finish()
                self._ended = index
            self._pass_on()
        except BaseException as error:
            if not isinstance(error, checks.HazardError):
                notes = vars(error).setdefault("__notes__", [])  # Python 3.10 has no add_note.
                notes.append(f"In block {index} of kernel {self._kernel}.")
            self._fail(error)
        finally:
            _thread.block = None

    def _fail(self, error: BaseException) -> None:
        if self.failure is None:
            self.failure = error
        for block in list(self._suspended):
            block.turn.put(None)

    def _join(self) -> None:
        # The list grows meanwhile, but only by the hand of a thread that has not yet been joined.
        for thread in self._threads:
            if thread.is_alive():  # Ctrl-C may have cut its start short.
                thread.join()
