import functools
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

EXAMPLES = Path(__file__).parents[3] / "examples"
SIXTEENS = st.integers(1, 40).map(lambda count: 16 * count)


@functools.cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name]


@pytest.mark.parametrize("size", [0, 1, 2047, 2049, 70_001])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int32])
def test_vector_add(size, dtype):
    x, y = (100 * torch.randn(2, size)).to(dtype)
    z = example("vector_add")(x.npu(), y.npu())
    assert torch.equal(z.cpu(), (x.double() + y.double()).to(dtype))


@pytest.mark.parametrize("shape", [(1, 1), (3, 63), (19, 1001), (9, 8192)])
def test_softmax(shape):
    x = 5 * torch.randn(shape) + 100
    y = example("softmax")(x.npu())
    torch.testing.assert_close(y.cpu().double(), x.double().softmax(-1), rtol=1e-5, atol=1e-30)


def check_matmul_leaky_relu(m, n, k):
    a, b = torch.randint(-8, 9, (m, k)).half(), torch.randint(-8, 9, (k, n)).half()
    bias = torch.randint(-8, 9, (n,)).float()
    c = example("matmul_leaky_relu")(a.npu(), b.npu(), bias.npu())
    expected = torch.nn.functional.leaky_relu(a.double() @ b.double() + bias, 0.01)
    torch.testing.assert_close(c.cpu().double(), expected, rtol=2e-7, atol=0)


@settings(max_examples=40)
@given(SIXTEENS, SIXTEENS, SIXTEENS)
def test_matmul_leaky_relu_is_right_for_multiples_of_16(m, n, k):
    check_matmul_leaky_relu(m, n, k)


def test_matmul_leaky_relu_with_many_base_tiles_on_each_core(tier):
    check_matmul_leaky_relu(16 * 23, 16 * 29, 48)


@pytest.mark.parametrize("name", ["vector_add", "softmax", "matmul_leaky_relu"])
def test_runs_as_a_script(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.removeprefix("largest error:")) < 1e-3
