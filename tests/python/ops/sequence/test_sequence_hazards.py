"""What the chip's sequence operators ignore or leave unwritten."""

import pytest
import torch_npu
from hazard_checks import assert_backward_hazard

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("npu.npu_fused_causal_conv1d", {"activation": "silu"}, "ignores activation"),
        ("npu.npu_fused_causal_conv1d", {"bias": lambda a: a["weight"][0]}, "ignores bias"),
        ("npu.npu_recurrent_gated_delta_rule", {"state": lambda a: a["state"].float()}, "bfloat16"),
    ],
)
def test_changed_samples(run_sample, name, changes, message):
    run_sample(name)
    with pytest.raises(HazardError, match=message):
        run_sample(name, **changes)


def sinkhorn(x, keeps):
    return torch_npu.npu_mhc_sinkhorn(x[None], num_iters=2, out_flag=int(keeps))[0]


def mix(x, keeps):
    streams, phi, alpha = x.repeat(1, 1, 4).half(), x.new_ones(24, 64), x.new_ones(3)
    return torch_npu.npu_mhc_pre(streams, phi, alpha, x.new_ones(24), out_flag=int(keeps))[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("function", [sinkhorn, mix])
def test_a_gradient_without_out_flag_is_a_hazard(function, compiled, ascend950):
    assert_backward_hazard(function, "out_flag", compiled)
