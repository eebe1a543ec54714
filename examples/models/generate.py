"""Generates text with a pretrained Llama-style model, written in torch_npu's fused operators.

It runs in bf16 and in W8A8, and compares each with the unmodified model. It needs `transformers`.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
import transformers
from layers import FloatLinear, Int8Linear, input_peaks
from race import in_fastest_dtype, race

BF16 = torch.bfloat16
MOST_TOKENS = 2048
# Any ordinary text shows which channels are large.
CALIBRATION = """The ferry left at dawn, carrying 42 passengers, two goats and a crate of lemons.
"Will it rain?" asked the captain. To find the area of a circle, multiply the square of its radius
by pi. def mean(values): return sum(values) / len(values)"""

Linear = Callable[[torch.Tensor], torch.Tensor]


class Layer:
    def __init__(self, layer: Any, config: Any, make_linear: Callable[..., Linear]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm = layer.input_layernorm.weight.detach().to("npu", BF16)
        self.mlp_norm = layer.post_attention_layernorm.weight.detach().to("npu", BF16)
        self.qkv = make_linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = make_linear(attention.o_proj)
        self.gate_and_up = make_linear(mlp.gate_proj, mlp.up_proj)
        self.down = make_linear(mlp.down_proj)
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.width = attention.head_dim
        shape = (2, 1, MOST_TOKENS, self.key_heads, self.width)
        self.keys, self.values = torch.zeros(shape, dtype=BF16, device="npu")

    def attend(
        self, x: torch.Tensor, start: int, rotation: tuple[torch.Tensor, ...], mask: dict[str, Any]
    ) -> torch.Tensor:
        count = len(x)
        heads = self.qkv(x).view(1, count, -1, self.width)
        query, key, value = heads.split([self.heads, self.key_heads, self.key_heads], 2)
        query, key = torch_npu.npu_apply_rotary_pos_emb(query, key, *rotation)
        self.keys[:, start : start + count] = key
        self.values[:, start : start + count] = value
        attended, _ = torch_npu.npu_fused_infer_attention_score(
            query.contiguous(),
            self.keys,
            self.values,
            actual_seq_lengths_kv=[start + count],
            num_heads=self.heads,
            num_key_value_heads=self.key_heads,
            scale=self.width**-0.5,
            input_layout="BSND",
            **mask,
        )
        return self.out(attended.view(count, -1))

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(torch_npu.npu_swiglu(self.gate_and_up(x)))


class Llama:
    """One sequence at a time. `make_linear` turns linear layers that share an input into one."""

    def __init__(self, model: Any, make_linear: Callable[..., Linear]) -> None:
        body = model.model
        self.epsilon = model.config.rms_norm_eps
        self.embeddings = body.embed_tokens.weight.detach().to("npu", BF16)
        self.layers = [Layer(layer, model.config, make_linear) for layer in body.layers]
        self.norm = body.norm.weight.detach().to("npu", BF16)
        self.head = make_linear(model.lm_head)
        tables = body.rotary_emb(torch.zeros(1), torch.arange(MOST_TOKENS)[None])
        self.cos, self.sin = (table[:, :, None].to("npu", BF16) for table in tables)
        self.future = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()

    def hidden(self, tokens: list[int], start: int) -> torch.Tensor:
        """The last layer's output for `tokens`, which follow `start` others in the cache."""
        end = start + len(tokens)
        rotation = self.cos[:, start:end], self.sin[:, start:end]
        mask = {"atten_mask": self.future, "sparse_mode": 3} if len(tokens) > 1 else {}
        residual = self.embeddings[torch.tensor(tokens).npu()]
        x = torch.zeros_like(residual)
        add_norm = torch_npu.npu_add_rms_norm
        for layer in self.layers:
            x, _, residual = add_norm(x, residual, layer.attention_norm, self.epsilon)
            x = layer.attend(x, start, rotation, mask)
            x, _, residual = add_norm(x, residual, layer.mlp_norm, self.epsilon)
            x = layer.feed_forward(x)
        return add_norm(x, residual, self.norm, self.epsilon)[0]

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self.head(self.hidden(tokens, 0)).float().cpu()

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens, start = list(prompt), 0
        for _ in range(count):
            last = self.hidden(tokens[start:], start)[-1:]
            start = len(tokens)
            tokens.append(int(self.head(last).argmax()))
        return tokens[len(prompt) :]


def on_npu(model: Any, calibration: torch.Tensor) -> dict[str, Llama]:
    peaks = input_peaks(model, input_ids=calibration)
    return {
        "bf16": Llama(model, lambda *layers: FloatLinear(*layers, dtype=BF16)),
        "W8A8": Llama(
            model, lambda *layers: Int8Linear(*layers, dtype=BF16, peaks=peaks[layers[0]])
        ),
    }


def generate_unmodified(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    tokens = model.generate(
        tokens, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count
    )
    return tokens[0, len(prompt) :].tolist()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Explain why the sky is blue, and why sunsets are red.")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time each model")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.LlamaForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    count = options.tokens
    if count < 1 or len(prompt) + count > MOST_TOKENS:
        parser.error(f"--tokens must be from 1 to {MOST_TOKENS - len(prompt)}, but got {count}")
    ours = on_npu(model, tokenizer(CALIBRATION, return_tensors="pt").input_ids)

    # One different token changes all that follows, so agreement is counted on the same text.
    answer = generate_unmodified(model, prompt, count)
    text = prompt + answer[:-1]
    expected = model(torch.tensor([text])).logits[0, -count:].log_softmax(-1)
    print(f"Unmodified, float32:\n{tokenizer.decode(answer)}\n")
    for name, llama in ours.items():
        found = llama.logits(text)[-count:].log_softmax(-1)
        same = int((found.argmax(-1) == expected.argmax(-1)).sum())
        divergence = float((expected.exp() * (expected - found)).sum(-1).mean())
        print(
            f"{name}: the same next token {same} times in {count}, KL divergence {divergence:.4f}"
        )
        print(f"{tokenizer.decode(llama.generate(prompt, count))}\n")

    fastest = in_fastest_dtype(model, lambda one: generate_unmodified(one, prompt, min(count, 16)))
    runs = {f"unmodified, {fastest.dtype}": lambda: generate_unmodified(fastest, prompt, count)}
    for name, llama in ours.items():
        runs[f"npu, {name}"] = lambda llama=llama: llama.generate(prompt, count)
    print(f"{len(prompt)} tokens of prompt, and {count} generated:")
    race(runs, options.rounds)


if __name__ == "__main__":
    main()
