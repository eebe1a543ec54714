"""What PyTorch has for the CPU only under private names."""

import torch

HAS_LAPACK: bool = torch._C.has_lapack
has_vnni = torch.cpu._is_vnni_supported

# Quantised matmuls, which `foothill bench` times as peers.
int_mm = torch._int_mm
pack_int4_weight = torch._convert_weight_to_int4pack_for_cpu
int4_weight_mm = torch._weight_int4pack_mm_for_cpu
int8_weight_mm = torch._weight_int8pack_mm


def multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU's products of a 16-bit float have a kernel, and not a reference loop."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    return (
        torch.backends.mkldnn.is_available()
        and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    )
