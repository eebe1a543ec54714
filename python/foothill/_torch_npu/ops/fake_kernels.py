"""Lets fake tensors through the operators that take lengths on the CPU beside npu tensors.

A fake tensor mode refuses such a call unless the operator has a fake kernel in Python. Only such a
kernel can make a size that depends on values, too, which npu_paged_cache_load needs.
"""

from typing import Any

import torch

from foothill._torch.dispatcher import OpOverload, call_composite_kernel
from foothill._torch.pytree import tree_map_only

_OF_ATB = (
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_flash_attention",
    "_npu_flash_attention_qlens",
    "_npu_flash_attention_unpad",
    "_npu_flash_attention_unpad_v2",
    "_npu_flash_attention_v3",
    "npu_ring_mla",
)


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
    _register(torch.ops.npu.npu_fusion_attention_v3.default)
    _register(torch.ops.npu.npu_fusion_attention_grad_v3.default)
    _register(torch.ops.foothill._fusion_attention_backward.v3)
    for name in _OF_ATB:
        _register(getattr(torch.ops.atb, name).default)
    _register(torch.ops.foothill.npu_ring_mla.out)
