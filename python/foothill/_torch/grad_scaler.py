"""PyTorch's loss scaler with one overflow flag, made by overriding its private steps."""

from typing import Any

import torch


def applies_scale_itself(optimizer: Any) -> bool:
    """True for PyTorch's optimisers with fused=True."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


class OneFlagScaler(torch.amp.GradScaler):
    """An overflow in one optimiser skips every later step until `update`, if `_dynamic` is set."""

    _dynamic: bool
    # Each is missing from some pickles: the first from a chip's, the second from older ones.
    _device = "npu"
    _has_overflow = False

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
