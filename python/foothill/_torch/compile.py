"""Joins `torch.compile`. Every `import torch` runs this, so the compiler is imported only later."""

import functools
from typing import Any

import torch

from foothill._torch import fake_tensor


def install() -> None:
    fake_tensor.install()
    for wrapper in (torch._TorchCompileWrapper, torch._TorchCompileInductorWrapper):
        _introduce_device_first(wrapper)
    _divert_from_inductor(torch._TorchCompileInductorWrapper)


def _introduce_device_first(wrapper: Any) -> None:
    """`torch.compile` makes one of these wrappers before Dynamo traces anything."""
    original = wrapper.__init__

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        from foothill._torch import dynamo

        dynamo.introduce_device()
        original(*args, **kwargs)

    wrapper.__init__ = initialize


def _divert_from_inductor(wrapper: Any) -> None:
    """Inductor has no code generator for an npu. Graphs that use none stay with it."""
    original = wrapper.__call__

    @functools.wraps(original)
    def compile_graph(self: Any, module: Any, example_inputs: Any, **kwargs: Any) -> Any:
        if not _uses_npu(module):
            return original(self, module, example_inputs, **kwargs)
        from foothill._torchair import backend

        return backend.npu_backend(module, example_inputs)

    wrapper.__call__ = compile_graph


def _uses_npu(module: torch.nn.Module) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    values = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    leaves = torch.utils._pytree.tree_leaves(values)
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "npu" for leaf in leaves)
