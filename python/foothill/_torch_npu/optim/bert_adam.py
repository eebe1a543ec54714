"""BertAdam, and its schedules."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import required

from foothill._pickles.upstream_paths import defined_in
from foothill._torch_npu.optim.base import (
    DTYPES,
    Group,
    NpuFusedOptimizerBase,
    State,
    check_decay_rates,
    check_settings,
    clip,
)
from foothill._torch_npu.optim.state import (
    add_weight_decay,
    count_step,
    update_moments,
)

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
        steps_before, rate, warmup = count_step(state) - 1, group["lr"], group["warmup"]
        if group["t_total"] != -1:
            done = steps_before / group["t_total"]
            rate *= done / warmup if done < warmup else _SCHEDULES[group["schedule"]](done, warmup)
        mean, square = update_moments(state, grad, (group["b1"], group["b2"]))
        update = add_weight_decay(mean / square.sqrt().add_(group["e"]), group, param)
        param.add_(update, alpha=-rate)
