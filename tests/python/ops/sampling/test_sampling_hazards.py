"""What the chip's sampling operators ignore or leave unwritten."""

import pytest
import torch_npu
from samples import half, int32

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


def test_multinomial_sampling_ignores_q(run_sample):
    name = "npu.npu_top_k_top_p_sample"
    run_sample(name)
    with pytest.raises(HazardError, match="ignores q"):
        run_sample(name, q=lambda a: a["logits"].float(), post_sample="multiNomial")


def test_a_large_k():
    with pytest.raises(HazardError, match="k up to 1024"):
        torch_npu.npu_top_k_top_p(half(1, 1100), k=int32(1025))


def test_sampling_ignores_a_large_top_k():
    with pytest.raises(HazardError, match="ignores top_k when it is above 1024"):
        torch_npu.npu_top_k_top_p_sample(half(1, 1100), int32(1025), half(1).abs())


def test_results_that_were_not_asked_for_are_nan(run_sample):
    returned, _ = run_sample(
        "npu.npu_top_k_top_p_sample",
    )
    assert returned[1].isnan().all()
    assert not returned[0].isnan().any()
