"""`@asc.jit`, and what a kernel can ask about its launch."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch

from foothill import _C
from foothill._asc.arguments import instance, integer
from foothill._asc.blocks import FRONT_END, Grid, current_block, in_kernel
from foothill._asc.integers import Int
from foothill._asc.passing import Loans, by_value, without_tensors
from foothill._asc.tensors import GlobalAddress
from foothill._torch.accelerator import DEVICE_TYPE
from foothill._torch.frames import never_compiled

_MAX_BLOCKS = 65535


class JitFunction:
    """A kernel when launched as `function[blocks, stream](...)`, and a helper when called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._name = function.__name__

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else functools.partial(self, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not in_kernel():
            raise RuntimeError(
                f"{self._name} can be called only in a running kernel. "
                f"To launch it, write {self._name}[blocks, stream](...)"
            )
        return self._function(*args, **kwargs)

    @never_compiled
    def __getitem__(self, options: Any) -> Callable[..., None]:
        blocks, *streams = options if isinstance(options, tuple) and options else (options,)
        count = integer(self._name, "the number of blocks", blocks)
        if not 1 <= count <= _MAX_BLOCKS:
            raise ValueError(
                f"{self._name}: the number of blocks must be from 1 to {_MAX_BLOCKS}, "
                f"but got {count}"
            )
        if len(streams) > 1:
            raise TypeError(f"{self._name}: a launch takes [blocks, stream], but got {options}")
        stream = _stream(self._name, streams[0]) if streams else None
        return functools.partial(self._launch, count, stream)

    @never_compiled
    def _launch(
        self, count: int, stream: torch.Stream | None, /, *args: Any, **kwargs: Any
    ) -> None:
        if in_kernel():
            raise RuntimeError(f"{self._name} cannot be launched from a running kernel")
        try:
            bound = inspect.signature(self._function).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        tensors: list[torch.Tensor] = []
        for name, value in bound.arguments.items():
            bound.arguments[name] = without_tensors(f"{self._name}: {name}", value, tensors)
        with stream or contextlib.nullcontext():
            _C.launch(self._name, functools.partial(self._run, count, bound), tensors)

    @never_compiled
    def _run(self, count: int, bound: inspect.BoundArguments, tensors: list[torch.Tensor]) -> None:
        grid = Grid(self._name, count)
        loans = Loans(self._name, grid.machine)
        try:
            addresses = [loans.lend(tensor) for tensor in tensors]
            grid.run(functools.partial(self._run_block, (bound.args, bound.kwargs), addresses))
        finally:
            grid.machine.close()
            loans.settle()
        if grid.failure is not None:
            raise grid.failure.with_traceback(_users_frames(grid.failure.__traceback__))

    def _run_block(self, arguments: tuple[Any, Any], addresses: list[GlobalAddress]) -> None:
        args, kwargs = by_value(arguments, addresses)
        result = self._function(*args, **kwargs)
        if result is not None:
            raise TypeError(
                f"{self._name}: a kernel must return None, but returned {type(result).__name__}"
            )


def _stream(kernel: str, given: object) -> torch.Stream | None:
    if given is None:
        return None
    if not isinstance(given, int):
        stream = instance(kernel, "stream", given, torch.Stream)
        return stream if stream.device.type == "npu" else None
    # What `npu_stream` gives: the type of the device, its index and the stream's number.
    if given >> 56 != DEVICE_TYPE:
        return None
    return torch.Stream(given % 2**48, (given >> 48) % 2**8, given >> 56)


def _users_frames(traceback: TracebackType | None) -> TracebackType | None:
    """Drops our frames, so that a traceback ends, and pdb stops, on the kernel's line."""
    entries = []
    while traceback is not None:
        module = traceback.tb_frame.f_globals.get("__name__")
        filename = traceback.tb_frame.f_code.co_filename
        if not filename.startswith(FRONT_END) and module != "foothill._hazards.checks":
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        # Ctrl-C can strike at the jump that closes a loop, which may have no line.
        line = entry.tb_lineno or entry.tb_frame.f_code.co_firstlineno
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, line)
    return traceback


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    if options:
        raise NotImplementedError(f"jit: the option {', '.join(options)} is not implemented")
    if function is None:
        return jit
    if not inspect.isfunction(function):
        raise TypeError(f"jit: the argument must be a function, but got {type(function).__name__}")
    return JitFunction(function)


def get_block_idx() -> Int:
    return Int(current_block("get_block_idx").index)


def get_block_num() -> Int:
    return Int(current_block("get_block_num").grid.count)


class Property(enum.Enum):
    """The size of a memory, by a position that lies in it."""

    TOTAL_UB_SIZE = "VECCALC"
    TOTAL_L1_SIZE = "A1"
    TOTAL_L0A_SIZE = "A2"
    TOTAL_L0B_SIZE = "B2"
    TOTAL_L0C_SIZE = "CO1"


TOTAL_UB_SIZE, TOTAL_L1_SIZE, TOTAL_L0A_SIZE, TOTAL_L0B_SIZE, TOTAL_L0C_SIZE = Property


def property(name: Property) -> Int:
    return Int(_C.aicore.capacity(instance("property", "name", name, Property).value))
