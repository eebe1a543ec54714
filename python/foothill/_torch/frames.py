"""Python's stack as PyTorch shapes it: its own frames, and Dynamo's view of ours."""

import os
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext, active_fake_mode

Function = TypeVar("Function", bound=Callable[..., Any])

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# How the file of an FX graph's generated code begins.
FX_FILE = "<eval_with_key>"
# PyTorch's files whose work, on a chip, is done on the host or needs only float32.
REPLACED_FILES = (
    "_tensor_str.py",
    "amp/grad_scaler.py",
    "distributed/fsdp/sharded_grad_scaler.py",
    "testing/_comparison.py",
)


def is_tracing() -> bool:
    """Whether the compiler is calling operators on fake tensors."""
    return bool(TracingContext.try_get() and active_fake_mode())


def traced_stack() -> list[traceback.FrameSummary]:
    """The program's frames at the call that Dynamo is tracing. Empty in any later trace."""
    from torch._dynamo.utils import get_current_node

    return [] if get_current_node() is None else TracingContext.extract_stack()


def never_compiled(function: Function) -> Function:
    """As torch.compiler.disable, which would import the compiler and add a frame."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function
