"""Runs operators with more and more memory, until each has enough. A program of its own.

Until then a call must raise, and hold on to nothing. The first that succeeds must be right.
"""

import contextlib
import functools
import re
import resource
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_npu

MIB = 1 << 20


@contextlib.contextmanager
def host_limit(spare):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@contextlib.contextmanager
def device_limit(spare):
    total = torch.npu.mem_get_info()[1]
    torch.npu.set_per_process_memory_fraction((torch.npu.memory_allocated() + spare) / total)
    try:
        yield
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)


codes = torch.randint(-9, 9, (2048, 4096), dtype=torch.int8).npu()
weight = torch_npu.npu_format_cast(codes, torch_npu.Format.FRACTAL_NZ)
scale = torch.full((4096,), 1e-3).npu()
x = torch.randn(1024, 4096).half().npu()


def repack_and_multiply():
    weight.copy_(codes)
    return torch_npu.npu_quant_matmul(codes[:40, :2048], weight, scale, output_dtype=torch.float16)


def attention_gradient():
    q = x.view(-1, 4, 64, 128)[:64].detach().requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(q, q, q), q, q)[0]


CALLS = {
    "packing": repack_and_multiply,
    "attention": attention_gradient,
    "matmul": lambda: x.view(-1, 64) @ x[:64, :64],
    "norm": lambda: torch_npu.npu_add_rms_norm(x, x, x[0])[0],
    "quantiser": lambda: torch_npu.npu_dynamic_quant(x.T)[0],
    "a CPU kernel": lambda: torch.cat([x, x]).cumsum(1),
}


def refusals_before_success(call, limit):
    expected = call()
    allocated = torch.npu.memory_allocated()
    for refusals in range(200):
        torch.npu.empty_cache()
        try:
            with limit(MIB // 4 + refusals**2 * MIB // 4):
                result = call()
        except RuntimeError as error:
            if not re.search("out of memory|bad_alloc", str(error)):
                raise
        else:
            assert torch.equal(result, expected)
            return refusals
        assert torch.npu.memory_allocated() == allocated
    raise AssertionError("no limit was enough")


for name, call in CALLS.items():
    count = functools.partial(refusals_before_success, call)
    print(f"{name}: {count(host_limit)} {count(device_limit)}", flush=True)
