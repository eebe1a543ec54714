"""Unmodified models of transformers, with random weights, on `npu` beside the CPU."""

import copy
import importlib.util

import torch
from torch.utils.flop_counter import FlopCounterMode

from foothill._cli.bench.measure import Call, Case
from foothill._torch import cpu_kernels

# Rounding errors add up over the layers.
_MOST_ERROR = 0.1


def are_available() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _language_model(name: str, layers: int, width: int) -> torch.nn.Module:
    """In the proportions of SmolLM2-135M, or of DistilBERT."""
    import transformers

    heads = width // 64
    if name == "bert":
        sizes = {"n_layers": layers, "dim": width, "hidden_dim": 4 * width, "n_heads": heads}
        return transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model("distilbert", **sizes)
        )
    experts = {"moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 4}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if name == "moe" else name,
        vocab_size=49152,
        hidden_size=width,
        intermediate_size=8 * width // 3,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(heads // 3, 1),
        tie_word_embeddings=True,
        **(experts if name == "moe" else {}),
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def language_case(
    name: str, work: str, dtype: torch.dtype, layers: int, width: int, tokens: int
) -> Case:
    words = torch.randint(0, 30000, (1, tokens))
    return _case(_language_model(name, layers, width), words, work, dtype)


def resnet_case(work: str, dtype: torch.dtype, batch: int, side: int) -> Case:
    """ResNet-18."""
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("resnet", **sizes))
    return _case(model, torch.randn(batch, 3, side, side), work, dtype)


def _bind(
    original: torch.nn.Module, batch: torch.Tensor, work: str, device: str, dtype: torch.dtype
) -> Call:
    model = copy.deepcopy(original).eval().to(device, dtype)
    x = batch.to(device, dtype if batch.is_floating_point() else None)
    forward = torch.compile(model, dynamic=False) if work == "compiled" else model

    def train() -> torch.Tensor:
        model.zero_grad()
        out = forward(x)[0]
        out.backward(out.detach() / 1024)
        return out

    return train if work == "train" else torch.no_grad()(lambda: forward(x)[0])


def _case(model: torch.nn.Module, batch: torch.Tensor, work: str, dtype: torch.dtype) -> Case:
    """`work` is `forward`, `train`, which adds the backward pass, or `compiled`."""
    peer = "Inductor" if work == "compiled" else "PyTorch"
    peers = {f"{peer} fp32": _bind(model, batch, work, "cpu", torch.float32)}
    # One token is bound by memory, which any CPU reads faster in 16 bits.
    if dtype != torch.float32 and (cpu_kernels.multiplies(dtype) or batch.numel() == 1):
        peers[peer] = _bind(model, batch, work, "cpu", dtype)
    eager = _bind(model, batch, "train" if work == "train" else "forward", "cpu", torch.float32)
    with FlopCounterMode(display=False) as counter:
        expected = eager()
    return Case(
        _bind(model, batch, work, "npu", dtype),
        peers,
        expected,
        counter.get_total_flops() / 2,
        dtype,
        sum(weight.numel() for weight in model.parameters()) * dtype.itemsize,
        _MOST_ERROR,
    )
