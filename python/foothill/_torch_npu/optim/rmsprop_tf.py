"""RMSprop as TensorFlow has it."""

from typing import Any

import torch
from torch import Tensor

from foothill._pickles.upstream_paths import defined_in
from foothill._torch_npu.optim.base import Group, NpuFusedOptimizerBase, State, check_settings
from foothill._torch_npu.optim.state import (
    add_weight_decay,
    buffer,
    count_step,
    update_mean,
    update_mean_square,
)


@defined_in("torch_npu.optim.npu_fused_rmsprop_tf")
class NpuFusedRMSpropTF(NpuFusedOptimizerBase):
    """TensorFlow's RMSprop: the mean square starts at 1, and `eps` is inside the root."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        lr_in_momentum: bool = True,
    ) -> None:
        rates = {"lr": lr, "alpha": alpha, "weight_decay": weight_decay, "momentum": momentum}
        check_settings(self, eps=eps, **rates)
        more = {"decoupled_decay": decoupled_decay, "lr_in_momentum": lr_in_momentum}
        super().__init__(params, {**rates, "eps": eps, "centered": centered, **more})

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        if group.get("decoupled_decay"):
            param.mul_(1 - group["weight_decay"])
        else:
            grad = add_weight_decay(grad, group, param)
        buffer(state, "square_avg", grad, start=1)
        update = grad / _variance(group, state, grad).add(group["eps"]).sqrt_()
        if group.get("lr_in_momentum"):
            param.sub_(_with_momentum(group, state, update.mul_(group["lr"])))
        else:
            param.add_(_with_momentum(group, state, update), alpha=-group["lr"])


def _variance(group: Group, state: State, grad: Tensor) -> Tensor:
    count_step(state)
    square = update_mean_square(state, "square_avg", grad, group["alpha"])
    if not group.get("centered"):
        return square
    mean = update_mean(state, "grad_avg", grad, group["alpha"])
    return torch.addcmul(square, mean, mean, value=-1)


def _with_momentum(group: Group, state: State, update: Tensor) -> Tensor:
    if not group.get("momentum"):
        return update
    return buffer(state, "momentum_buffer", update).mul_(group["momentum"]).add_(update)
