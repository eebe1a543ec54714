"""`torchair.use_internal_format_weight`."""

import torch

from foothill._torch_npu.npu import Format


def use_internal_format_weight(model: torch.nn.Module) -> None:
    """Casts linear layers' weights to FRACTAL_NZ, and float16 convolutions' to FRACTAL_Z."""
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            continue
        weight = layer.weight
        if weight.is_cpu:
            raise RuntimeError(
                f"use_internal_format_weight: Cpu weight is not supported, but the weight of "
                f"{name or 'the model'} is on the CPU"
            )
        if isinstance(layer, torch.nn.Linear):
            weight.data = torch.ops.npu.npu_format_cast(weight.data, Format.FRACTAL_NZ)
        elif layer.groups == 1 and weight.dtype == torch.float16:
            weight.data = torch.ops.npu.npu_format_cast(weight.data, Format.FRACTAL_Z)
