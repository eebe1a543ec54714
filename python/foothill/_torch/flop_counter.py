"""A dispatch mode that applies PyTorch's formulas for FLOPs to the operators on an npu."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class CountingMode(TorchDispatchMode):
    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        aten = torch.ops.aten
        # PyTorch has formulas for its GPU attention kernels only.
        forward = flop_registry[aten._scaled_dot_product_flash_attention]
        backward = flop_registry[aten._scaled_dot_product_flash_attention_backward]
        self.formulas = flop_registry | {
            aten._scaled_dot_product_flash_attention_for_cpu: forward,
            aten._scaled_dot_product_flash_attention_for_cpu_backward: backward,
            aten._scaled_dot_product_fused_attention_overrideable: forward,
            aten._scaled_dot_product_fused_attention_overrideable_backward: backward,
        }
        self.is_paused = False
        self.recorded = self.traversed = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        formula = self.formulas.get(func.overloadpacket)
        if formula is None and torch.is_inference_mode_enabled():
            # Without autograd, linear and matmul arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if formula and any(isinstance(a, torch.Tensor) and a.device.type == "npu" for a in args):
            flops = formula(*args, **kwargs, out_val=result)
            self.traversed += flops
            self.recorded += 0 if self.is_paused else flops
        return result
