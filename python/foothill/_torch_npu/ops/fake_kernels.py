"""Lets fake tensors through the operators that take lengths on the CPU beside npu tensors.

A fake tensor mode refuses such a call unless the operator has a fake kernel in Python. Only such a
kernel can make a size that depends on values, too, which npu_paged_cache_load needs.
"""

from typing import Any

import torch

from foothill import _C
from foothill._torch.dispatcher import OpOverload, call_composite_kernel
from foothill._torch.pytree import tree_map_only


def _register(operator: OpOverload) -> None:
    def moved(values: Any, device: torch.device | str) -> Any:
        def like(t: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

        return tree_map_only(torch.Tensor, like, values)

    def fake(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = moved(((query, *args), kwargs), "meta")
        return moved(call_composite_kernel(operator, *args, **kwargs), query.device)

    torch.library.register_fake(operator, fake)


def _loaded_rows(*args: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    tokens = torch.library.get_ctx().new_dynamic_size()
    return tuple(cache.new_empty(tokens, *cache.shape[2:]) for cache in args[:2])


def register_fake_kernels() -> None:
    torch.library.register_fake(torch.ops.atb.npu_paged_cache_load.default, _loaded_rows)
    for operator in _C.catalogue():
        if operator.on_host:
            namespace, name, overload, *_ = f"{operator.kernel}.default".replace("::", ".").split(
                "."
            )
            _register(getattr(getattr(getattr(torch.ops, namespace), name), overload))
