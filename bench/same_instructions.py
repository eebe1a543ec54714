"""Holds PyTorch's CPU kernels to the tier in FOOTHILL_ISA. Import it first: they look only once."""

import os

VARIABLES = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")
LIMITS = {
    "avx2": ("avx2", "AVX2", "AVX2"),
    "avx512": ("avx512", "AVX512_CORE_BF16", "AVX512_E3"),
}

if limits := LIMITS.get(os.environ.get("FOOTHILL_ISA", "")):
    os.environ.update(zip(VARIABLES, limits, strict=True))
