"""What the chip's sparse attention leaves unwritten."""

import pytest
import torch
import torch_npu
from samples import half
from torch.testing import assert_close

from foothill import HazardWarning

pytestmark = pytest.mark.usefixtures("checks")


def test_results_that_were_not_asked_for_are_nan(run_sample):
    returned, _ = run_sample("npu.npu_block_sparse_attention", softmax_lse_flag=0)
    assert returned[1].isnan().all()
    assert not returned[0].isnan().any()


def test_a_block_sparse_gradient_without_its_statistics(checks):
    qkv = [half(1, 2, 9, 128).requires_grad_() for _ in range(3)]

    def gradients(flag):
        out, _ = torch_npu.npu_block_sparse_attention(
            *qkv,
            torch.ones(1, 2, 1, 1, dtype=torch.int8).npu(),
            [128, 128],
            q_input_layout="BNSD",
            kv_input_layout="BNSD",
            num_key_value_heads=2,
            scale_value=0.1,
            softmax_lse_flag=flag,
        )
        return torch.autograd.grad(out, qkv, torch.ones_like(out))

    expected = gradients(1)
    checks("warn")
    with pytest.warns(HazardWarning, match="softmax_lse was not written"):
        assert_close(gradients(0), expected)
