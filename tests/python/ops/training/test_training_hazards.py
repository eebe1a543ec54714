"""What the chip's optimiser steps and dropout get wrong."""

import pytest
import torch
import torch_npu
from samples import half, trained

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


@pytest.mark.parametrize(
    ("dtype", "message"),
    [(torch.float16, "epsilon to float16"), (torch.bfloat16, "beta2 to bfloat16")],
)
def test_adam_numbers_that_the_dtype_cannot_hold(dtype, message):
    grad, *out = torch.ones(4, 3, dtype=dtype).npu()
    with pytest.raises(HazardError, match=message):
        torch_npu.npu_apply_adam_w(
            1, 1, 1e-3, 0, 0.9, 0.999, 1e-8, grad, None, False, False, out=out
        )
    assert all(x.eq(1).all() for x in out)


def test_the_gradient_of_what_is_added_before_a_softmax_is_a_hazard():
    scores = trained(half(1, 32, 128, 128))
    y = torch_npu.npu_dropout_with_add_softmax(scores, trained(half(*scores.shape)), 1, 0.1, -1)[2]
    torch.autograd.grad(y.sum(), scores, retain_graph=True)
    with pytest.raises(HazardError, match="gives x1 the result's gradient"):
        y.sum().backward()
