"""The rest of torchair's top level."""

import os
from typing import Any, NoReturn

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


def patch_for_hcom() -> None:
    """Does nothing: Dynamo traces `torch.distributed`'s collectives itself."""


def readable_cache(cache_bin: str, print_output: bool = True, file: str | None = None) -> NoReturn:
    if not os.path.exists(cache_bin):
        raise ValueError(
            f"Cache file {cache_bin} does not exist: cache_compile stores nothing here"
        )
    raise NotImplementedError(f"readable_cache: {cache_bin} was written for CANN, and is not read")


def dynamo_export(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "dynamo_export writes a graph for CANN's Graph Engine, which Foothill does not provide. "
        "torch.export works on npu tensors."
    )


def register_fx_node_ge_converter(aten_op: Any) -> Any:
    """The converter is never called: in a graph too, an operator runs its eager kernel."""
    return lambda converter: converter
