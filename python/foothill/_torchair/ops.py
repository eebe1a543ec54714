"""`torchair.ops`: ordering between streams, which a CPU always has, and printing from a graph."""

from collections.abc import Sequence
from typing import Any

import torch

from foothill._torch_npu import npu
from foothill._torchair import scope

_TAGS: set[str] = set()


def npu_create_tagged_event(tag: str) -> npu.Event:
    if tag in _TAGS:
        raise ValueError(f"tagged event tag {tag} is already in use")
    _TAGS.add(tag)
    return npu.Event()


def npu_tagged_event_record(event: npu.Event) -> None:
    """Does nothing: all earlier work is done."""


def npu_tagged_event_wait(event: npu.Event) -> None:
    """Does nothing: all earlier work is done."""


def npu_record_tagged_stream(input: torch.Tensor, tagged_stream: str) -> None:
    """Does nothing: memory is never freed while work on it is pending."""


def record() -> torch.Tensor:
    """A token for `wait`."""
    return torch.empty(0, device="npu")


def wait(tensors: Sequence[torch.Tensor]) -> None:
    """Only checks its argument: the tensors are already computed."""
    if not tensors:
        raise ValueError("torchair.ops.wait() requires at least one tensor input")
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise ValueError("arguments of torchair.ops.wait() must be torch.Tensor")


def npu_print(*args: Any, summarize_size: int = 3, tensor_detail: bool = False) -> None:
    """Prints without breaking the graph. It shows `summarize_size` values at each end."""
    for position, item in enumerate(args):
        if not isinstance(item, (torch.Tensor, str, bool, float, int)):
            raise TypeError(
                f"npu_print: arguments must be tensors, strings or numbers, but got "
                f"{type(item).__name__} at position {position}"
            )
    tensors = [item.detach() for item in args if isinstance(item, torch.Tensor)]
    if not tensors:
        raise ValueError("npu_print() requires at least one tensor input")
    if not isinstance(summarize_size, int) or summarize_size == 0 or summarize_size < -1:
        raise ValueError(
            f"summarize_size must be positive or -1 for all elements, got {summarize_size}"
        )
    words = ["" if isinstance(item, torch.Tensor) else str(item) for item in args]
    places = [i for i, item in enumerate(args) if isinstance(item, torch.Tensor)]
    torch.ops.air.print(tensors, places, words, summarize_size, tensor_detail)


def _summary(tensor: torch.Tensor, edge: int) -> str:
    if tensor.dim() == 0:
        return f"{tensor.item():.9g}" if tensor.is_floating_point() else str(int(tensor))
    separator = " " if tensor.dim() == 1 else "\n "
    if edge < 0 or len(tensor) <= 2 * edge:
        return f"[{separator.join(_summary(part, edge) for part in tensor)}]"
    head, tail = ([_summary(part, edge) for part in end] for end in (tensor[:edge], tensor[-edge:]))
    return f"[{separator.join([*head, '...', *tail])}]"


def _print(
    tensors: list[torch.Tensor], places: list[int], words: list[str], edge: int, detail: bool
) -> None:
    if tensors[0].is_meta:
        return
    for place, tensor in zip(places, tensors, strict=True):
        text = _summary(tensor.cpu(), edge)
        if detail:
            text = f"tensor({text}, shape={list(tensor.shape)}, dtype={tensor.dtype})"
        words[place] = text
    print(*words, flush=True)


scope.define_marker(
    "print(Tensor[] tensors, int[] places, str[] words, int edge, bool detail) -> ()", _print
)
