"""Joins `torch.compile`, through the wrappers that it makes around a backend."""

from typing import Any

import torch

from foothill._torch.patching import Function, patch
from foothill._torch.pytree import tree_leaves


def install(npu_backend: Function) -> None:
    def compile_graph(original: Function, self: Any, model_: Any, inputs_: Any, **more: Any) -> Any:
        """Inductor has no code generator for an npu. Graphs that use none stay with it."""
        if _uses_npu(model_):
            return npu_backend(model_, inputs_)
        return original(self, model_, inputs_, **more)

    patch(torch._TorchCompileWrapper, "__init__", _introduce_device_first)
    patch(torch._TorchCompileInductorWrapper, "__init__", _introduce_device_first)
    patch(torch._TorchCompileInductorWrapper, "__call__", compile_graph)


def _introduce_device_first(original: Function, *args: Any, **kwargs: Any) -> None:
    """A wrapper is made before Dynamo traces anything, and only by a program that compiles."""
    from foothill._torch import dynamo

    dynamo.introduce_device()
    original(*args, **kwargs)


def _uses_npu(module: torch.nn.Module) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    leaves = tree_leaves([node.meta.get("example_value") for g in graphs for node in g.nodes])
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in leaves)
