"""Finds the line of the user's code to which an operator's hazard belongs."""

import functools
import os
import sys
from types import FrameType
from typing import Literal

import torch
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext, active_fake_mode

import foothill
from foothill import _C
from foothill._hazards import checks

_Author = Literal[
    "user",
    "relay",  # Passes the user's calls on.
    "foothill",  # Makes calls of its own, which a chip would not see.
    "replaced",  # On a chip, works on the host or needs only float32.
]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FOOTHILL = tuple(os.path.join(folder, "") for folder in foothill.__path__)
_RELAYS = (
    "_api/explain.py",
    "_mindiesd/",
    "_torch/",
    "_torch_npu/contrib.py",
    "_torch_npu/npu/",
    "_torch_npu/optim/",
    "_torchair/",
)
_REPLACED = (
    "_tensor_str.py",
    "amp/grad_scaler.py",
    "distributed/fsdp/sharded_grad_scaler.py",
    "testing/_comparison.py",
)
_STANDARD = tuple(sys.modules[name].__file__ for name in ("contextlib", "functools"))


@functools.cache
def _author_of(filename: str) -> _Author:
    if filename.startswith(_TORCH):
        return "replaced" if filename.endswith(_REPLACED) else "relay"
    for folder in _FOOTHILL:
        if filename.startswith(folder):
            return "relay" if filename.startswith(_RELAYS, len(folder)) else "foothill"
    if filename.startswith("<eval_with_key>") or filename in _STANDARD:
        return "relay"
    return "user"


def _users_line(kind: str, frame: FrameType | None) -> tuple[str, int] | None:
    """None if the call is not the user's. A race is the user's whoever comes upon it."""
    innermost = frame
    while frame is not None:
        filename = frame.f_code.co_filename
        author = _author_of(filename)
        if author == "user":
            # Code with no file is generated, unless it is that of `python -c`.
            if filename != "<string>" or frame.f_globals.get("__name__") == "__main__":
                return filename, frame.f_lineno
        elif (author == "replaced" and kind != "argument") or (
            author == "foothill" and frame is innermost and kind != "stream"
        ):
            return None
        frame = frame.f_back
    return "<unknown>", 0


def _traced_line() -> tuple[str, int] | None:
    """The compiler calls an operator several times on fake tensors. Only Dynamo's call counts."""
    from torch._dynamo.utils import get_current_node

    if get_current_node() is not None:
        for entry in reversed(TracingContext.extract_stack()):
            if _author_of(entry.filename) == "user":
                return entry.filename, entry.lineno or 0
    return None


def _is_excused_gradient(kind: str) -> bool:
    node = torch._C._current_autograd_node()
    if node is None:
        return False
    number = node._sequence_nr()
    is_own = kind not in ("stream", "argument") and _C.own_work_made_node(number)
    return is_own or checks.is_allowed_in_gradient(kind, number)


def report(kind: str, operator: str, reason: str, remedy: str) -> None:
    """Called by an operator, on the thread that runs it."""
    is_traced = TracingContext.try_get() and active_fake_mode()
    place = _traced_line() if is_traced else _users_line(kind, sys._getframe().f_back)
    if place is None or _is_excused_gradient(kind):
        return
    finding = checks.Finding(kind, operator, reason, remedy, *place, count=1)
    checks.report(finding, f"{operator}: {reason}. {remedy} [{kind}]")


# Between the graphs of a compiled function, Dynamo would take this for the user's code.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(report.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
