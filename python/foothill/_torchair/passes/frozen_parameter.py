"""`frozen_parameter`: a graph's matmuls pack their weights once."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from foothill import _C
from foothill._torchair.passes import nodes
from foothill._torchair.passes.matcher import Finding

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Each matmul's weight, and the dtypes that it packs.
_WEIGHTS: dict[Any, tuple[str, tuple[torch.dtype, ...]]] = {
    "aten::mm": ("mat2", _FLOATS),
    "aten::addmm": ("mat2", _FLOATS),
    "aten::bmm": ("mat2", _FLOATS),
    "npu::npu_transpose_batchmatmul": ("weight", _FLOATS),
    "npu::npu_quant_matmul": ("x2", (torch.int8,)),
    "npu::npu_quant_matmul_gelu": ("x2", (torch.int8,)),
}


def find_weights(graph: Graph, constants: Collection[int]) -> tuple[list[int], list[Finding]]:
    """Of the positions of the inputs that are parameters or buffers, those that are weights."""
    inputs = graph.find_nodes(op="placeholder")
    candidates = {inputs[position] for position in constants}
    findings, weights = [], []
    for node in graph.nodes:
        weight = _weight_of(node)
        if weight is None or weight not in candidates:
            continue
        candidates.remove(weight)
        written = any(nodes.mutates(user) and user.args[0] is weight for user in weight.users)
        obstacle = "the graph writes to the weight" if written else None
        findings.append(Finding("a packed weight", nodes.user_line(node), obstacle))
        if not written:
            weights.append(inputs.index(weight))
    return weights, findings


def with_packed_weights(run: Callable[..., Any], positions: Sequence[int]) -> Callable[..., Any]:
    """Modules of one class share a graph, so it packs whichever weights it is called with."""
    if not positions:
        return run
    return lambda *inputs: _C.call_frozen([inputs[i] for i in positions], run, inputs)


def _weight_of(node: Node) -> Node | None:
    if not nodes.is_known(node) or node.target.name() not in _WEIGHTS:  # type: ignore[union-attr]
        return None
    argument, dtypes = _WEIGHTS[node.target.name()]  # type: ignore[union-attr]
    weight = nodes.base(nodes.arguments(node)[argument])
    fake = nodes.value(weight)
    usable = fake is not None and fake.device.type == "npu" and fake.dim() >= 2
    return weight if usable and fake.dtype in dtypes else None
