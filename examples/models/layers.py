"""Linear layers on the npu, in a float type or in W8A8: int8 weights and int8 activations."""

import torch
import torch.nn.functional as F
import torch_npu

FRACTAL_NZ = 29


def joined(*layers: torch.nn.Linear) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The weight and bias of one layer that gives the outputs of `layers` side by side."""
    weight = torch.cat([layer.weight.detach().float() for layer in layers])
    if layers[0].bias is None:
        return weight, None
    return weight, torch.cat([layer.bias.detach().float() for layer in layers])


class FloatLinear:
    def __init__(self, *layers: torch.nn.Linear, dtype: torch.dtype) -> None:
        weight, bias = joined(*layers)
        self.weight = weight.to("npu", dtype)
        self.bias = None if bias is None else bias.to("npu", dtype)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.weight, self.bias)


class Int8Linear:
    """Weights have a scale for each output, and activations one for each token.

    A few input channels of a transformer are far larger than the rest, and would leave the others
    too few steps. Given each channel's largest value in `peaks`, the layer shrinks those channels
    and grows their weights to match (SmoothQuant: Xiao et al., 2023).
    """

    def __init__(
        self, *layers: torch.nn.Linear, dtype: torch.dtype, peaks: torch.Tensor | None = None
    ) -> None:
        weight, bias = joined(*layers)
        self.dtype, self.smoothing = dtype, None
        if peaks is not None:
            smoothing = (weight.abs().amax(0).clamp(min=1e-5) / peaks.clamp(min=1e-5)).sqrt()
            self.smoothing = smoothing.to("npu", dtype)
            weight = weight / self.smoothing.cpu().float()
        scale = weight.abs().amax(1).clamp(min=1e-12) / 127
        codes = (weight / scale[:, None]).round().to(torch.int8)
        self.weight = torch_npu.npu_format_cast(codes.T.contiguous().npu(), FRACTAL_NZ)
        self.scale = scale.npu()
        self.bias = None if bias is None else bias.to("npu", dtype)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        codes, steps = torch_npu.npu_dynamic_quant(x, smooth_scales=self.smoothing)
        return torch_npu.npu_quant_matmul(
            codes,
            self.weight,
            self.scale,
            pertoken_scale=steps,
            bias=self.bias,
            output_dtype=self.dtype,
        )

    def then_gelu(self, x: torch.Tensor) -> torch.Tensor:
        codes, steps = torch_npu.npu_dynamic_quant(x, smooth_scales=self.smoothing)
        return torch_npu.npu_quant_matmul_gelu(
            codes, self.weight, steps, self.scale, bias=self.bias
        )


def input_peaks(model: torch.nn.Module, **inputs: torch.Tensor) -> dict[object, torch.Tensor]:
    """The largest value in each input channel of each linear layer, over one call of `model`."""
    peaks: dict[object, torch.Tensor] = {}

    def record(layer: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        peaks[layer] = arguments[0].flatten(0, -2).abs().amax(0).float()

    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(record) for layer in linears]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return peaks
