"""What FX and Dynamo note on a graph's nodes, and running a node's operator on fake tensors."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import has_side_effect

from foothill._torch import release

_STREAM_WAITS = {
    "record_stream",
    "synchronize_device",
    "synchronize_event",
    "synchronize_stream",
    "wait_event",
    "wait_stream",
}


def keep_in_graphs(operator: Any) -> None:
    """FX would remove its calls as dead code if nothing uses their results."""
    has_side_effect(operator)


def example_value(node: Node) -> Any:
    """The fake result of a node of Dynamo's graph."""
    return node.meta["example_value"]


def is_erased(node: Node) -> bool:
    return node._erased


def is_stream_call(node: Node) -> bool:
    """Whether it is one of the operators by which Dynamo traces streams and events."""
    return release.stream_operator(node) is not None


def is_stream_wait(node: Node) -> bool:
    return release.stream_operator(node) in _STREAM_WAITS


@contextlib.contextmanager
def tracing_like(fake: Any) -> Iterator[None]:
    """Operators run as in the trace that made `fake`, but log no traceback if they raise."""
    mode = detect_fake_mode([fake]) or contextlib.nullcontext()
    log = logging.getLogger("torch._subclasses.fake_tensor")
    before, log.disabled = log.disabled, True
    try:
        with mode, enable_python_dispatcher():
            yield
    finally:
        log.disabled = before
