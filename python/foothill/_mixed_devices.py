"""Lets fake tensors through the operators that take lengths on the CPU beside npu tensors.

A fake tensor mode refuses such a call unless the operator has a fake kernel in Python.
"""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only


def _register(operator: OpOverload) -> None:
    def moved(values: Any, device: torch.device | str) -> Any:
        return tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device=device), values)

    def fake(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved(((query, *args), kwargs), "meta")
        kernel = torch._C.DispatchKey.CompositeExplicitAutograd
        return moved(operator._op_dk(kernel, *args, **kwargs), query.device)

    torch.library.register_fake(operator, fake)


def register_fake_kernels() -> None:
    _register(torch.ops.npu.npu_fusion_attention_v3.default)
    _register(torch.ops.npu.npu_fusion_attention_grad_v3.default)
    _register(torch.ops.foothill._fusion_attention_backward.v3)
