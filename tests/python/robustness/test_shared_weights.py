"""Eight Python threads that multiply by the same NZ weights."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_npu

THREADS, ROUNDS, K, N = 8, 12, 200, 328
INT8, FP16 = torch.int8, torch.float16


def small_integers(*shape, dtype):
    """Their products and sums are exact in every type."""
    return torch.randint(-2, 3, shape).to(dtype)


def ones(size, dtype=torch.float32):
    return torch.ones(size, dtype=dtype, device="npu")


def quant_matmul(x, w):
    return torch_npu.npu_quant_matmul(x, w, ones(w.shape[1]), output_dtype=torch.int32)


def quant_matmul_gelu(x, w):
    return torch_npu.npu_quant_matmul_gelu(x, w, ones(len(x)), ones(w.shape[1]))


def weight_quant_matmul(x, w):
    return torch_npu.npu_weight_quant_batchmatmul(x, w, ones(w.shape[1], FP16))


@pytest.mark.parametrize(
    ("multiply", "x_dtype", "weight_dtype", "activation"),
    [
        (quant_matmul, INT8, INT8, torch.positive),
        (quant_matmul_gelu, INT8, INT8, F.gelu),
        (weight_quant_matmul, FP16, INT8, torch.positive),
        (torch.matmul, FP16, FP16, torch.positive),
    ],
    ids=["quant_matmul", "quant_matmul_gelu", "weight_quant", "matmul"],
)
def test_all_race_to_pack_a_weight_that_was_just_written(
    multiply, x_dtype, weight_dtype, activation
):
    versions = small_integers(ROUNDS, K, N, dtype=weight_dtype)
    weight = torch_npu.npu_format_cast(versions[0].npu(), torch_npu.Format.FRACTAL_NZ)
    upcoming = iter(versions)
    start = threading.Barrier(THREADS, action=lambda: weight.copy_(next(upcoming)), timeout=120)
    inputs = [small_integers(1 + 9 * i, K, dtype=x_dtype) for i in range(THREADS)]
    # Half take the whole. The others' views have packed copies of their own, which evict the rest.
    depths = [K - 8 * i * (i % 2) for i in range(THREADS)]

    def work(x, depth):
        x, results = x[:, :depth].npu(), []
        try:
            for _ in range(ROUNDS):
                start.wait()
                results.append([multiply(x, weight[:depth]).cpu() for _ in range(3)])
        except BaseException:
            start.abort()
            raise
        return results

    with ThreadPoolExecutor(THREADS) as pool:
        everyone = list(pool.map(work, inputs, depths))
    for x, depth, results in zip(inputs, depths, everyone, strict=True):
        for version, repeats in zip(versions, results, strict=True):
            exact = activation(x[:, :depth].double() @ version[:depth].double())
            torch.testing.assert_close(repeats[0].double(), exact, rtol=6e-4, atol=1e-5)
            assert all(torch.equal(again, repeats[0]) for again in repeats)
    assert torch_npu.get_npu_format(weight) == torch_npu.Format.FRACTAL_NZ
