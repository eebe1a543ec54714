"""Tells a block that polls in vain from one that only reads the same data often.

No count of reads can. But a `while` loop that comes round with its variables and all memory as they
were will do so for ever, unless another block changes global memory. A `for` loop runs out.
"""

import dataclasses
import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any

from foothill import _C

# More than one, since the order of a queue's buffers is not part of a state.
_REPEATS = 16
_MOST_STATES = 32
_SIMPLE = (int, str, bytes, range, enum.Enum, type, types.ModuleType, types.NoneType)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A span of bytecode that can be left and entered again only by a jump to before it."""

    head: int
    end: int
    is_while: bool
    #: The variables that can affect what it does.
    names: frozenset[str]


def _names_read(instructions: list[dis.Instruction]) -> frozenset[str]:
    """Leaves out a variable that is only counted up, as in `spins += 1`."""
    names: set[str] = set()
    for i, load in enumerate(instructions):
        if "LOAD_" not in load.opname or load.opcode in dis.hasconst:
            continue
        match instructions[i + 1 : i + 4]:
            case [step, operation, store] if (
                step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
                and operation.opname.startswith(("BINARY_OP", "BINARY_ADD", "INPLACE_"))
                and (store.opname, store.argval) == ("STORE_FAST", load.argval)
            ):
                continue
        loaded = load.argval if isinstance(load.argval, tuple) else (load.argval,)
        names.update(name for name in loaded if isinstance(name, str))
    return frozenset(names)


@functools.lru_cache(maxsize=256)
def _loops(code: types.CodeType) -> dict[int, _Loop]:
    """By the offset of its head, and of each jump there: Python's versions report either."""
    instructions = list(dis.get_instructions(code))
    jumps = [
        (jump.offset, jump.argval)
        for jump in instructions
        if jump.opcode in dis.hasjrel + dis.hasjabs and jump.argval <= jump.offset
    ]
    loops = {}
    for source, head in jumps:
        end = source
        for other, target in jumps:
            if head <= target <= end:
                end = max(end, other)
        body = [each for each in instructions if head <= each.offset <= end]
        first = next(each for each in body if each.opname != "EXTENDED_ARG")
        loops[head] = _Loop(head, end, first.opname != "FOR_ITER", _names_read(body))
    return {source: loops[head] for source, head in jumps} | loops


def _global_names(code: types.CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_global_names, inner))


class _Snapshot:
    """Turns values into ones that are equal only if nothing in them has changed."""

    def __init__(self, front_end: str) -> None:
        self._front_end = front_end
        self._seen: dict[int, tuple[int, Any]] = {}

    def of(self, value: Any) -> Hashable:
        if isinstance(value, _SIMPLE):
            return type(value), value
        if isinstance(value, float):
            return value.hex()  # NaN is not equal to itself.
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        parts = self._parts(value)
        # What cannot be looked into, such as an iterator, may have changed.
        return object() if parts is None else (type(value), *map(self.of, parts))

    def _parts(self, value: Any) -> list[Any] | None:
        match value:
            case tuple() | list() | set() | frozenset():
                return list(value)
            case dict():
                return [*value, *value.values()]
            case types.FunctionType():
                return self._parts_of_function(value)
            case types.MethodType():
                return [value.__func__, value.__self__]
            case types.BuiltinFunctionType():
                return [value.__name__, value.__self__]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case _C.aicore.Tensor():
                return [value.address(), value.size()]
            case _C.aicore.Queue():
                return [value.queued(), value.idle()]
        kinds = type(value).__mro__[:-1]
        # A type that is written in C has a __new__ of its own, and state that does not show.
        if any(isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType) for kind in kinds):
            return None
        slots = [name for kind in kinds for name in vars(kind).get("__slots__", ())]
        fields = getattr(value, "__dict__", {})
        return [*fields, *fields.values(), *(getattr(value, name, None) for name in slots)]

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        if code.co_filename.startswith(self._front_end):
            return [id(code)]
        # Cells are equal to a new one while they are empty.
        cells = [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
        used = map(function.__globals__.get, sorted(_global_names(code)))
        return [id(code), function.__defaults__, *cells, *used]


@dataclasses.dataclass
class _Rounds:
    """The states in which a loop has come round."""

    states: set[Hashable] = dataclasses.field(default_factory=set)
    repeats: int = 0


def _trace_nothing(frame: types.FrameType, event: str, argument: Any) -> None:
    return None


class LoopWatch:
    """Follows the loops of one block, for some of its turns in which global memory has not changed.

    It is a trace function, and passes events on to a debugger's.
    """

    def __init__(self, machine: Any, core: Any, front_end: str) -> None:
        self._machine = machine
        self._core = core
        self._front_end = front_end
        self._version = -1
        self._idle_turns = 0
        self._rounds: dict[tuple[types.FrameType, int], _Rounds] = {}
        self._endless: tuple[types.FrameType, _Loop] | None = None
        self._tracers: dict[types.FrameType, Any] = {}
        self._outer_tracer: Any = None

    def is_stuck(self) -> bool:
        return self._endless is not None and self._version == self._machine.version()

    def begin_turn(self, outermost: types.CodeType) -> None:
        """`outermost` is what calls the kernel."""
        if self._version != self._machine.version():
            self._version, self._idle_turns, self._endless = self._machine.version(), 0, None
        self._idle_turns += 1
        # Tracing is slow, so it takes a quarter of each doubling, which any loop comes to fit.
        doubling = 1 << self._idle_turns.bit_length() - 1
        if self._endless or (doubling > 1 and 4 * self._idle_turns < 5 * doubling):
            self._attach(outermost)
        else:
            self._rounds.clear()

    def end_turn(self) -> None:
        if not self._tracers:
            return
        for frame, tracer in self._tracers.items():
            if frame.f_trace == self._trace:  # Unless breakpoint() has taken over.
                frame.f_trace = tracer
        self._tracers = {}
        if sys.gettrace() is _trace_nothing:
            sys.settrace(self._outer_tracer)

    def _attach(self, outermost: types.CodeType) -> None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not outermost:
            code = frame.f_code
            # A generator's loop goes on only for as long as its caller's does.
            if not (
                code.co_filename.startswith(self._front_end) or code.co_flags & inspect.CO_GENERATOR
            ):
                self._tracers[frame], frame.f_trace = frame.f_trace, self._trace
            frame = frame.f_back
        self._outer_tracer = sys.gettrace()
        # Only a tracer that is written in Python makes frames call their own.
        if self._tracers and not inspect.isroutine(self._outer_tracer):
            sys.settrace(_trace_nothing)

    def _trace(self, frame: types.FrameType, event: str, argument: Any) -> Callable[..., Any]:
        if self._endless is not None:
            holder, loop = self._endless
            if frame is holder and (
                event == "return" or not loop.head <= frame.f_lasti <= loop.end
            ):
                self._endless = None  # The host has changed the memory.
                self._rounds.clear()
        elif event == "line" and frame.f_lasti in (loops := _loops(frame.f_code)):
            self._come_round(frame, loops[frame.f_lasti])
        if sys.gettrace() is not _trace_nothing and (debugger := self._tracers.get(frame)):
            debugger(frame, event, argument)
        return self._trace

    def _come_round(self, frame: types.FrameType, loop: _Loop) -> None:
        for inner in [key for key in self._rounds if key[0] is frame and key[1] > loop.head]:
            del self._rounds[inner]
        if not loop.is_while:
            return
        rounds = self._rounds.setdefault((frame, loop.head), _Rounds())
        if len(rounds.states) > _MOST_STATES:
            return
        variables = frame.f_globals | dict(frame.f_locals)
        nested = [each for each in frame.f_code.co_consts if isinstance(each, types.CodeType)]
        names = sorted(loop.names.union(*map(_global_names, nested)))
        values = _Snapshot(self._front_end).of([variables.get(name) for name in names])
        state: Hashable = self._machine.version(), values
        if state in rounds.states:
            state = state, self._core.digest()
        rounds.repeats = rounds.repeats + 1 if state in rounds.states else 0
        rounds.states.add(state)
        if rounds.repeats >= _REPEATS:
            self._endless = frame, loop
