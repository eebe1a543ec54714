import torch
import torch_npu
from float64_checks import check_with_gradients
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int32, trained
from serving_reference import (
    ints,
    npu,
)


def test_gather_sparse_index():
    x, index = torch.randn(4, 3), ints([3, 0], [3, 1])
    check_with_gradients(
        lambda x: torch_npu.npu_gather_sparse_index(x, index.npu()), lambda x: x[index], x
    )
    gradient = torch_npu.npu_gather_sparse_index_backward(
        torch.ones(2, 2, 3).npu(), [4, 3], index.npu()
    )
    assert gradient.tolist() == [[count] * 3 for count in (1, 1, 0, 2)]


SAMPLES = {
    "npu.npu_gather_sparse_index": lambda: call(trained(half(3, 4)), int32([2, 0])),
    "npu.npu_gather_sparse_index_backward": lambda: call(half(2, 4), [3, 4], int32(2, 0)),
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_gather_sparse_index", {"index": ints(3)}, OfValues("from 0 to 2, but got 3")),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
