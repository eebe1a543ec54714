"""Each optimiser's arguments and update rule. Groups and states have upstream's keys."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import required

from foothill._pickles.upstream_paths import defined_in
from foothill._torch_npu.optim.base import (
    DTYPES,
    Group,
    NpuFusedOptimizerBase,
    State,
    buffer,
    check_decay_rates,
    check_settings,
    clip,
    joint_norm,
)

Betas = tuple[float, float]


def _count_step(state: State) -> int:
    state["step"] = int(state.get("step", 0)) + 1
    return state["step"]


def _plus_decay(tensor: Tensor, group: Group, param: Tensor) -> Tensor:
    return tensor.add(param, alpha=group["weight_decay"]) if group["weight_decay"] else tensor


def _average(state: State, name: str, value: Tensor, rate: float) -> Tensor:
    return buffer(state, name, value).mul_(rate).add_(value, alpha=1 - rate)


def _average_square(state: State, name: str, value: Tensor, rate: float) -> Tensor:
    return buffer(state, name, value).mul_(rate).addcmul_(value, value, value=1 - rate)


def _moments(state: State, grad: Tensor, betas: Betas) -> tuple[Tensor, Tensor]:
    mean = _average(state, "exp_avg", grad, betas[0])
    return mean, _average_square(state, "exp_avg_sq", grad, betas[1])


def _adam_terms(group: Group, state: State, grad: Tensor) -> tuple[Tensor, Tensor, float]:
    """Adam moves by the first over the second, times the third. Both biases are corrected."""
    step, betas = _count_step(state), group["betas"]
    mean, square = _moments(state, grad, betas)
    if group.get("amsgrad"):
        square = buffer(state, "max_exp_avg_sq", grad).clamp_(min=square)
    spread = square.sqrt().div_(math.sqrt(1 - betas[1] ** step)).add_(group["eps"])
    return mean, spread, -group["lr"] / (1 - betas[0] ** step)


@defined_in("torch_npu.optim.npu_fused_sgd")
class NpuFusedSGD(NpuFusedOptimizerBase):
    """As `torch.optim.SGD`."""

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        check_settings(self, **settings)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, settings | {"dampening": dampening, "nesterov": nesterov})

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        grad = _plus_decay(grad, group, param)
        if momentum := group["momentum"]:
            if (velocity := state.get("momentum_buffer")) is None:
                velocity = state["momentum_buffer"] = grad.clone()
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - group["dampening"])
            grad = grad.add(velocity, alpha=momentum) if group.get("nesterov") else velocity
        param.add_(grad, alpha=-group["lr"])


@defined_in("torch_npu.optim.npu_fused_adadelta")
class NpuFusedAdadelta(NpuFusedOptimizerBase):
    """As `torch.optim.Adadelta`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        check_settings(self, **settings)
        if rho > 1:
            raise ValueError(f"NpuFusedAdadelta: rho must be at most 1, but got {rho}")
        super().__init__(params, settings)

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        _count_step(state)
        grad = _plus_decay(grad, group, param)
        spread = _average_square(state, "square_avg", grad, group["rho"]).add(group["eps"]).sqrt_()
        move = buffer(state, "acc_delta", grad).add(group["eps"]).sqrt_().div_(spread).mul_(grad)
        _average_square(state, "acc_delta", move, group["rho"])
        param.add_(move, alpha=-group["lr"])


class _AdamBase(NpuFusedOptimizerBase):
    def __init__(
        self, params: Any, lr: float, betas: Betas, eps: float, weight_decay: float, **more: Any
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        check_settings(self, **settings)
        check_decay_rates(self, **{"betas[0]": betas[0], "betas[1]": betas[1]})
        super().__init__(params, {"betas": betas, **settings, **more})


@defined_in("torch_npu.optim.npu_fused_adam")
class NpuFusedAdam(_AdamBase):
    """As `torch.optim.Adam`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad=amsgrad)

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        mean, spread, rate = _adam_terms(group, state, _plus_decay(grad, group, param))
        param.addcdiv_(mean, spread, value=rate)


@defined_in("torch_npu.optim.npu_fused_adamw")
class NpuFusedAdamW(_AdamBase):
    """As `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad=amsgrad)

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        mean, spread, rate = _adam_terms(group, state, grad)
        param.mul_(1 - group["lr"] * group["weight_decay"]).addcdiv_(mean, spread, value=rate)


@defined_in("torch_npu.optim.npu_fused_adamp")
class NpuFusedAdamP(_AdamBase):
    """AdamW that does not grow the norm of weights whose scale has no effect on the loss."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
    ) -> None:
        more = {"delta": delta, "wd_ratio": wd_ratio, "nesterov": nesterov}
        super().__init__(params, lr, betas, eps, weight_decay, **more)

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        mean, spread, rate = _adam_terms(group, state, grad)
        move = (grad.lerp(mean, group["betas"][0]) if group["nesterov"] else mean) / spread
        decay = group["lr"] * group["weight_decay"]
        if (radial := self._radial_direction(group, param, grad)) is not None:
            along = (radial * move.reshape(radial.shape)).sum(1, keepdim=True)
            move -= (radial * along).view(move.shape)
            decay *= group["wd_ratio"]
        param.mul_(1 - decay).add_(move, alpha=rate)

    @staticmethod
    def _radial_direction(group: Group, param: Tensor, grad: Tensor) -> Tensor | None:
        """Unit rows of the channels, or else of the layer, if the gradient is square to them."""
        if param.dim() < 2 or param.numel() == 0:
            return None
        for rows in (len(param), 1):
            unit, unit_grad = (
                flat / (flat.norm(dim=1, keepdim=True) + group["eps"])
                for flat in (param.reshape(rows, -1), grad.reshape(rows, -1))
            )
            if (unit * unit_grad).sum(1).abs().max() < group["delta"] / math.sqrt(unit.size(1)):
                return unit
        return None


@defined_in("torch_npu.optim.npu_fused_lamb")
class NpuFusedLamb(_AdamBase):
    """Adam without bias correction, whose step has a norm in proportion to the parameter's."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        adam: bool = False,
        use_global_grad_norm: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)
        self.adam = adam
        self.use_global_grad_norm = use_global_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        kept = {"adam": self.adam, "use_global_grad_norm": self.use_global_grad_norm}
        return super().__getstate__() | kept | {"global_grad_norm": torch.ones(1)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "adam"):
            self.adam = self.use_global_grad_norm = False
            warnings.warn(
                "NpuFusedLamb: upstream's pickle lacks adam and use_global_grad_norm, so both "
                "are now False",
                stacklevel=1,
            )

    def _prepare(self) -> None:
        self._grad_norm = 1.0
        if self.use_global_grad_norm:
            self._report(
                "upstream's step fails with use_global_grad_norm=True",
                "Call clip_grad_norm_fused_(1.0) before each step instead.",
            )
            self._grad_norm = float(joint_norm([grad for _, grad in self._all_trained()]))

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        _count_step(state)
        if self._grad_norm > 1:
            grad = grad / self._grad_norm
        mean, square = _moments(state, grad, group["betas"])
        move = _plus_decay(mean / square.sqrt().add_(group["eps"]), group, param)
        trust = 1.0
        if not self.adam:
            size, length = min(float(joint_norm([param])), 10), float(joint_norm([move]))
            trust = size / length if size and length else 1
        param.add_(move, alpha=-group["lr"] * trust)


# The share of the learning rate after the warm-up, from the share of the steps done.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda done, warmup: 1,
    "warmup_cosine": lambda done, warmup: (1 + math.cos(math.pi * done)) / 2,
    "warmup_linear": lambda done, warmup: max(1 - done, 0) / (1 - warmup),
    "warmup_poly": lambda done, warmup: math.sqrt(max(1 - done, 0)),
}


@defined_in("torch_npu.optim.npu_fused_bert_adam")
class NpuFusedBertAdam(NpuFusedOptimizerBase):
    """BERT's Adam: no bias correction, a schedule of its own, and clipping within each group."""

    def __init__(
        self,
        params: Any,
        lr: Any = required,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        check_settings(self, lr=lr, e=e)
        check_decay_rates(self, b1=b1, b2=b2, warmup=0 if warmup == -1 else warmup)
        if schedule not in _SCHEDULES:
            raise ValueError(
                f"NpuFusedBertAdam: schedule must be one of {list(_SCHEDULES)}, "
                f"but got {schedule!r}"
            )
        timing = {"lr": lr, "schedule": schedule, "warmup": warmup, "t_total": t_total}
        rates = {"b1": b1, "b2": b2, "e": e, "weight_decay": weight_decay}
        super().__init__(params, {**timing, **rates, "max_grad_norm": max_grad_norm})
        # As upstream does, this outranks a group's own setting.
        self.max_grad_norm = max_grad_norm

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"max_grad_norm": self.max_grad_norm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("max_grad_norm", self.defaults["max_grad_norm"])

    def _check_schedule(self, group: Group) -> None:
        states = [self.state[param] for param in group["params"] if self.state.get(param)]
        if states and not self._has_stepped:
            self._report(
                "upstream starts the schedule again when it resumes from a saved state",
                "Set t_total=-1, and use a scheduler of PyTorch's.",
            )
        done = max((state.get("step", 0) for state in states), default=0) / group["t_total"]
        if (group["schedule"] == "warmup_cosine" and done >= group["warmup"]) or (
            group["schedule"] == "warmup_poly" and done > 1
        ):
            self._report(
                "upstream's step fails after the warm-up of warmup_cosine, and past the end of "
                "warmup_poly",
                "Use warmup_linear, or a scheduler of PyTorch's.",
            )

    def _prepare(self) -> None:
        for group in self.param_groups:
            if group["t_total"] != -1:
                self._check_schedule(group)
        for group in self.param_groups if self.max_grad_norm > 0 else ():
            for dtype in DTYPES:
                clip([g for _, g in self._trained(group) if g.dtype == dtype], self.max_grad_norm)

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        steps_before, rate, warmup = _count_step(state) - 1, group["lr"], group["warmup"]
        if group["t_total"] != -1:
            done = steps_before / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        mean, square = _moments(state, grad, (group["b1"], group["b2"]))
        param.add_(_plus_decay(mean / square.sqrt().add_(group["e"]), group, param), alpha=-rate)


@defined_in("torch_npu.optim.npu_fused_rmsprop")
class NpuFusedRMSprop(NpuFusedOptimizerBase):
    """As `torch.optim.RMSprop`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        rates = {"lr": lr, "alpha": alpha, "weight_decay": weight_decay, "momentum": momentum}
        check_settings(self, eps=eps, **rates)
        super().__init__(params, {**rates, "eps": eps, "centered": centered})

    def _update(self, group: Group, state: State, param: Tensor, grad: Tensor) -> None:
        grad = _plus_decay(grad, group, param)
        move = grad / _rmsprop_variance(group, state, grad).sqrt().add_(group["eps"])
        param.add_(_with_momentum(group, state, move), alpha=-group["lr"])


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
            grad = _plus_decay(grad, group, param)
        buffer(state, "square_avg", grad, start=1)
        move = grad / _rmsprop_variance(group, state, grad).add(group["eps"]).sqrt_()
        if group.get("lr_in_momentum"):
            param.sub_(_with_momentum(group, state, move.mul_(group["lr"])))
        else:
            param.add_(_with_momentum(group, state, move), alpha=-group["lr"])


def _rmsprop_variance(group: Group, state: State, grad: Tensor) -> Tensor:
    _count_step(state)
    square = _average_square(state, "square_avg", grad, group["alpha"])
    if not group.get("centered"):
        return square
    mean = _average(state, "grad_avg", grad, group["alpha"])
    return torch.addcmul(square, mean, mean, value=-1)


def _with_momentum(group: Group, state: State, move: Tensor) -> Tensor:
    if not group.get("momentum"):
        return move
    return buffer(state, "momentum_buffer", move).mul_(group["momentum"]).add_(move)
