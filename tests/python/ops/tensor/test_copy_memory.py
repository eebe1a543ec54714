import samples
import torch
import torch_npu
from low_precision import ones
from refusals import assert_refuses, refusals
from samples import arguments_of, half


def test_copy_memory():
    target = torch.zeros(2, 3).npu()
    assert torch_npu.copy_memory_(target, ones(2, 3)) is target and target.eq(1).all()


def test_prefetch_may_start_at_the_last_byte():
    x = ones(3)
    assert torch_npu.npu_prefetch(x, x, 100, 11) is None


SAMPLES = {
    "npu.copy_memory_": lambda: samples.call(half(3), half(3)),
    "npu.npu_prefetch": lambda: samples.call(half(3), None, 4),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("npu_prefetch", lambda: {"offset": 6}, "offset must be less than the 6 bytes"),
        ("npu_prefetch", lambda: {"max_size": 0}, "max_size must be at least 1, but got 0"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
