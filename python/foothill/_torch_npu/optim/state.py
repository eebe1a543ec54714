"""What an optimiser keeps for each parameter, under upstream's keys."""

import torch
from torch import Tensor

from foothill._torch_npu.optim.base import Betas, Group, State


def buffer(state: State, name: str, like: Tensor, start: float = 0) -> Tensor:
    if name not in state:
        state[name] = torch.full_like(like, start)
    return state[name]


def count_step(state: State) -> int:
    """Upstream keeps an int, where PyTorch keeps a tensor."""
    state["step"] = int(state.get("step", 0)) + 1
    return state["step"]


def add_weight_decay(tensor: Tensor, group: Group, param: Tensor) -> Tensor:
    return tensor.add(param, alpha=group["weight_decay"]) if group["weight_decay"] else tensor


def update_mean(state: State, name: str, value: Tensor, rate: float) -> Tensor:
    return buffer(state, name, value).mul_(rate).add_(value, alpha=1 - rate)


def update_mean_square(state: State, name: str, value: Tensor, rate: float) -> Tensor:
    return buffer(state, name, value).mul_(rate).addcmul_(value, value, value=1 - rate)


def update_moments(state: State, grad: Tensor, betas: Betas) -> tuple[Tensor, Tensor]:
    mean = update_mean(state, "exp_avg", grad, betas[0])
    return mean, update_mean_square(state, "exp_avg_sq", grad, betas[1])
