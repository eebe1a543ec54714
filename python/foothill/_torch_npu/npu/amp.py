"""Mixed precision: PyTorch's own, with `npu` filled in."""

import functools
import inspect
import warnings
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from foothill._torch_npu.npu.utils import is_available

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="npu")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="npu")


class autocast(torch.amp.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype=dtype, enabled=enabled, cache_enabled=cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Upstream's scaler. An overflow in one optimiser skips every later step until `update`.

    With `dynamic=False` the scale stays as it is, and no step is skipped.
    """

    # Each is missing from some pickles: the first from a chip's, the second from older ones.
    _device = "npu"
    _has_overflow = False

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        dynamic: bool = True,
        enabled: bool = True,
    ) -> None:
        if enabled and not is_available():
            warnings.warn("GradScaler is disabled, since no npu is available", stacklevel=2)
            enabled = False
        if enabled and not (growth_factor > 1 and backoff_factor < 1):
            raise ValueError(
                "GradScaler: growth_factor must be over 1 and backoff_factor under 1, "
                f"but got {growth_factor} and {backoff_factor}"
            )
        super().__init__("npu", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        self._dynamic = dynamic

    def scale(self, outputs: Any) -> Any:
        for output in tree_leaves(outputs) if self._enabled else ():
            if isinstance(output, torch.Tensor) and output.device.type != "npu":
                raise ValueError(f"GradScaler: outputs must be on an npu, but got {output.device}")
        return super().scale(outputs)

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
    ) -> dict[torch.device, torch.Tensor]:
        gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
        takes_half = allow_fp16 or hasattr(optimizer, "is_fused_optimizer")
        if not takes_half and any(g is not None and g.dtype == torch.float16 for g in gradients):
            raise TypeError("Attempting to unscale FP16 gradients.")
        flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
        if self._dynamic and any(flag.item() for flag in flags.values()):
            self._has_overflow = True
        # Upstream has a flag even for an optimiser without gradients, which can therefore step.
        flags.setdefault(found_inf.device, found_inf)
        return {device: flag.fill_(self._has_overflow) for device, flag in flags.items()}

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> float | None:
        if self._enabled:
            _check_takes_scaler(optimizer)
            # They are stale if another optimiser has overflowed since `unscale_`.
            for flag in self._found_inf_per_device(optimizer).values():
                flag.fill_(self._has_overflow)
        return super().step(optimizer, *args, **kwargs)

    def _maybe_opt_step(
        self, optimizer: Any, optimizer_state: dict[str, Any], *args: Any, **kwargs: Any
    ) -> float | None:
        if not self._has_overflow:
            return optimizer.step(*args, **kwargs)
        print("Gradient overflow. Skipping step")
        return None

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        scale, good_steps = self._check_scale_growth_tracker("update")
        if new_scale is None and self._dynamic:
            overflow = torch.full_like(scale, self._has_overflow)
            factors = self._growth_factor, self._backoff_factor, self._growth_interval
            torch._amp_update_scale_(scale, good_steps, overflow, *factors)
            if good_steps.item() == 0:
                change = "reducing" if self._has_overflow else "increasing"
                print(f"Loss scaler {change} loss scale to {scale.item()}")
        super().update(scale if new_scale is None else new_scale)
        self._has_overflow = False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"dynamic": self._dynamic} if self._enabled else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._enabled and "dynamic" not in state_dict:
            _report(
                "GradScaler.load_state_dict",
                "a chip raises KeyError for a state without 'dynamic'",
                "Add 'dynamic': True to a state that PyTorch's own scaler saved.",
            )
        self._dynamic = state_dict.get("dynamic", self._dynamic)

    def __getstate__(self) -> dict[str, Any]:
        """With what upstream's class needs to resume on a chip."""
        flags = dict.fromkeys(("_has_overflow", "_clear_overflow_flag", "_dist_initialized"), False)
        return super().__getstate__() | flags | {"_dist_overflow_count": None}


def _check_takes_scaler(optimizer: Any) -> None:
    if not getattr(optimizer, "_step_supports_amp_scaling", False):
        return
    signature = inspect.signature(optimizer.step).parameters.values()
    if not any(each.name == "grad_scaler" or each.kind is each.VAR_KEYWORD for each in signature):
        _report(
            "GradScaler.step",
            f"a chip passes grad_scaler to {type(optimizer).__name__}.step, which lacks it",
            "Use an optimiser without fused=True.",
        )


def _report(operator: str, reason: str, remedy: str) -> None:
    from foothill._hazards import attribution

    attribution.report("argument", operator, reason, remedy)
