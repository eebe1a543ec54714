"""Times whole pipelines in float16 on `npu`, beside float32 on the CPU: `pipelines.py [NAME ...]`.

It needs diffusers and transformers, and downloads openai/whisper-tiny. The diffusers models are
tiny and have random weights. The exit status is 1 if a pipeline is slower on `npu`.
"""

import copy
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import same_instructions  # noqa: F401
import torch

from foothill._cli.bench import timing

ROUNDS = 3
STEPS = 2
TOKENS = 16

Run = Callable[[], torch.Tensor]


@cache
def diffusers_models() -> dict[str, Any]:
    import diffusers

    torch.manual_seed(0)
    models = {
        "unet": diffusers.UNet2DModel(
            sample_size=32,
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        ),
        "dit": diffusers.DiTTransformer2DModel(
            num_attention_heads=4, attention_head_dim=32, num_layers=4, out_channels=8
        ),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(32, 64),
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
        ),
    }
    return {name: model.eval() for name, model in models.items()}


def placed(name: str, device: str, dtype: torch.dtype) -> Any:
    return copy.deepcopy(diffusers_models()[name]).type(dtype).to(device)


def sampled(pipeline: Any, **arguments: Any) -> Run:
    pipeline.set_progress_bar_config(disable=True)
    run = partial(pipeline, num_inference_steps=STEPS, output_type="np", **arguments)
    return lambda: torch.from_numpy(run().images)


def unet(device: str, dtype: torch.dtype) -> Run:
    from diffusers import DDIMPipeline, DDIMScheduler

    return sampled(DDIMPipeline(placed("unet", device, dtype), DDIMScheduler()), batch_size=2)


def dit(device: str, dtype: torch.dtype) -> Run:
    from diffusers import DDIMScheduler, DiTPipeline

    parts = placed("dit", device, dtype), placed("vae", device, dtype), DDIMScheduler()
    return sampled(DiTPipeline(*parts), class_labels=[1])


def vae(device: str, dtype: torch.dtype) -> Run:
    model, image = placed("vae", device, dtype), torch.randn(1, 3, 64, 64).to(device, dtype)
    return lambda: model(image).sample


def whisper(device: str, dtype: torch.dtype) -> Run:
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny", dtype=dtype)
    features = torch.randn(1, 80, 3000).to(device, dtype)
    lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    return partial(model.to(device).generate, features, language="en", **lengths)


PIPELINES = {build.__name__: build for build in (unet, dit, vae, whisper)}


@torch.no_grad()
def measure(name: str) -> float:
    build = PIPELINES[name]
    calls = {"npu": build("npu", torch.float16), "cpu": build("cpu", torch.float32)}
    if not calls["npu"]().isfinite().all():
        sys.exit(f"{name}: the result on npu is not finite")
    times = timing.interleaved(calls, ROUNDS)
    ratio = timing.speedup(times["npu"], times["cpu"])
    print(f"{name:12}{statistics.median(times['npu']) * 1e3:8.1f} ms{ratio:6.2f}x", flush=True)
    return ratio


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PIPELINES):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(PIPELINES)}")
    warnings.simplefilter("ignore")
    sys.exit(int(min(map(measure, sys.argv[1:] or PIPELINES)) < 1))
