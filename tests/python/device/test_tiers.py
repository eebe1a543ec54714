"""The kernels beside the rest of the process: settings, signals, threads and PyTorch's kernels."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_npu

from foothill import _C

PRELUDE = """
    import torch, torch_npu
    from foothill import _C

    def product(size=64):
        ones = torch.ones(size, size, dtype=torch.int8).npu()
        scale = torch.ones(size).npu()
        return torch_npu.npu_quant_matmul_gelu(ones, ones, scale, scale)
"""


def program(code):
    return textwrap.dedent(PRELUDE) + textwrap.dedent(code)


def test_the_best_tier_is_the_one_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    known = {"amx_int8": "amx", "avx512vl": "avx512", "avx2": "avx2", "asimd": "neon"}
    expected = [tier for flag, tier in known.items() if flag in flags]
    # A sandbox may refuse AMX although the CPU has it.
    assert _C.available_tiers() in ([*expected, "portable"], [*expected[1:], "portable"])
    assert set(expected) - set(_C.available_tiers()) <= {"amx"}


def test_the_setting_chooses_a_tier(run_python):
    code = program("print(_C.current_tier(), product()[0, 0].item())")
    assert run_python(code, FOOTHILL_ISA=" Portable ").stdout == "portable 64.0\n"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("sse", "FOOTHILL_ISA must be one of portable, neon, avx2, avx512, amx, but got 'sse'"),
        ("avx2" if "neon" in _C.available_tiers() else "neon", "a tier that this machine can run"),
    ],
)
def test_a_bad_setting_lists_the_good_ones(run_python, value, message):
    assert message in run_python(program("product()"), status=1, FOOTHILL_ISA=value).stderr


def test_a_small_signal_stack_gives_a_lower_tier(run_python):
    code = program("""
        import ctypes

        stack = ctypes.create_string_buffer(8192)
        description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
        # Linux refuses the stack if PyTorch has already been granted AMX.
        installed = ctypes.CDLL(None).sigaltstack(description, None) == 0
        assert (product() == 64).all()
        assert not (installed and _C.current_tier() == "amx")
    """)
    run_python(code, FOOTHILL_ISA="")


def test_kernels_run_on_the_threads_of_one_openmp_runtime(run_python):
    code = program("""
        import os, pathlib, threading

        def others():
            tasks = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
            return len(tasks)

        ones = torch.ones(100, 300, dtype=torch.int8).npu()
        arguments = ones, ones.T, torch.ones(100).npu(), torch.ones(100).npu()
        torch.set_num_threads(3)
        before = others()
        torch_npu.npu_quant_matmul_gelu(*(t.to("meta") for t in arguments))
        assert others() == before
        torch_npu.npu_quant_matmul_gelu(*arguments)
        assert others() == before + 2
        maps = pathlib.Path("/proc/self/maps").read_text().split()
        assert len({path for path in maps if "libgomp" in path or "libomp" in path}) == 1
    """)
    run_python(code, FOOTHILL_ISA="portable")


def test_alternating_with_pytorchs_bfloat16_kernels_keeps_both_right():
    def alternate(seed):
        generator = torch.Generator().manual_seed(seed)
        a = torch.randint(-128, 128, (70, 100), dtype=torch.int8, generator=generator)
        x = torch.randn(1, 2, 40, 48, generator=generator).bfloat16()
        scale = torch.full((70,), 3e-3)
        ours = F.gelu(a.double() @ a.double().T * scale[0].double() ** 2)
        attention = F.scaled_dot_product_attention(*[x.double()] * 3)
        for _ in range(5):
            out = torch_npu.npu_quant_matmul_gelu(a.npu(), a.npu().T, scale.npu(), scale.npu())
            torch.testing.assert_close(out.cpu().double(), ours, rtol=1e-3, atol=1e-5)
            for got, wanted in [
                (x @ x.mT, x.double() @ x.double().mT),
                (F.scaled_dot_product_attention(x, x, x), attention),
            ]:
                torch.testing.assert_close(got.double(), wanted, rtol=2e-2, atol=2e-2)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(alternate, range(3)))
