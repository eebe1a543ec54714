"""Embeds sentences with a pretrained BERT-style model, in W8A8 and with fused attention.

It compares batches of 32 x 64 tokens with the unmodified model. It needs `transformers`.
"""

import argparse
import itertools
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
import transformers
from layers import Int8Linear, input_peaks
from race import in_fastest_dtype, race

HALF = torch.float16
BATCH, TOKENS = 32, 64
CALIBRATION = ["Prices rose by 3% in May, the bank said.", "How do I mend a puncture on my bike?"]
SENTENCES = [
    "The harbour was quiet until the fishing boats came back with the evening tide.",
    "A compiler turns source code into instructions that a processor can run.",
    "She planted tomatoes, beans and basil along the sunny wall of the garden.",
    "Interest on the loan is charged monthly, and may change with the base rate.",
    "The goalkeeper saved two penalties, and the match went to extra time.",
    "Take one tablet after meals, and see a doctor if the fever lasts three days.",
    "Glaciers carve wide valleys as they creep down from the high mountains.",
    "The orchestra tuned up while the last of the audience found their seats.",
]


class AddAndNorm:
    def __init__(self, norm: torch.nn.LayerNorm) -> None:
        self.weight, self.bias = (t.detach().to("npu", HALF) for t in (norm.weight, norm.bias))
        self.epsilon = norm.eps

    def __call__(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x.add_(residual), x.shape[-1:], self.weight, self.bias, self.epsilon)


class Layer:
    def __init__(self, layer: Any, peaks: dict[object, torch.Tensor]) -> None:
        def int8(*layers: torch.nn.Linear) -> Int8Linear:
            return Int8Linear(*layers, dtype=HALF, peaks=peaks[layers[0]])

        attention = layer.attention.self
        self.heads, self.width = attention.num_attention_heads, attention.attention_head_size
        self.qkv = int8(attention.query, attention.key, attention.value)
        self.out = int8(layer.attention.output.dense)
        self.attention_norm = AddAndNorm(layer.attention.output.LayerNorm)
        self.up, self.down = int8(layer.intermediate.dense), int8(layer.output.dense)
        self.output_norm = AddAndNorm(layer.output.LayerNorm)

    def __call__(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).view(len(padding), -1, 3 * x.shape[-1]).chunk(3, -1)
        attended = torch_npu.npu_fusion_attention(
            query, key, value, self.heads, "BSH", atten_mask=padding, scale=self.width**-0.5
        )[0]
        x = self.attention_norm(self.out(attended.view(x.shape)), x)
        return self.output_norm(self.down(self.up.then_gelu(x)), x)


class Encoder:
    def __init__(self, model: Any, calibration: dict[str, torch.Tensor]) -> None:
        tables, peaks = model.embeddings, input_peaks(model, **calibration)
        self.words = tables.word_embeddings.weight.detach().to("npu", HALF)
        places = tables.position_embeddings.weight + tables.token_type_embeddings.weight[0]
        self.places = places.detach().to("npu", HALF)
        self.norm = AddAndNorm(tables.LayerNorm)
        self.layers = [Layer(layer, peaks) for layer in model.encoder.layer]

    def __call__(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        batch, tokens = input_ids.shape
        shown = attention_mask.npu()
        padding = (shown == 0)[:, None, None].expand(batch, 1, tokens, tokens).contiguous()
        x = self.norm(F.embedding(input_ids.npu(), self.words), self.places[:tokens]).flatten(0, 1)
        for layer in self.layers:
            x = layer(x, padding)
        return pooled(x.view(batch, tokens, -1), shown).cpu()


def pooled(hidden: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """The mean over each sentence's tokens, at unit length."""
    return F.normalize((attention_mask[:, None].float() @ hidden.float())[:, 0], dim=-1)


def embed_unmodified(model: Any, **batch: torch.Tensor) -> torch.Tensor:
    return pooled(model(**batch).last_hidden_state, batch["attention_mask"])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=9, help="how often to time each model")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.BertModel.from_pretrained(options.model, dtype=torch.float32)

    def tokenize(texts: list[str], **padding: Any) -> dict[str, torch.Tensor]:
        return dict(tokenizer(texts, return_tensors="pt", return_token_type_ids=False, **padding))

    encoder = Encoder(model, tokenize(CALIBRATION, padding=True))
    runs = itertools.product(range(len(SENTENCES)), range(1, BATCH // len(SENTENCES) + 1))
    texts = [" ".join((SENTENCES * 2)[first : first + count]) for first, count in runs]
    batch = tokenize(texts, padding="max_length", truncation=True, max_length=TOKENS)

    cosines = (encoder(**batch) * embed_unmodified(model, **batch)).sum(-1)
    print(f"Cosine with the unmodified model: mean {cosines.mean():.4f}, least {cosines.min():.4f}")

    few = {name: tensor[:4] for name, tensor in batch.items()}
    fastest = in_fastest_dtype(model, lambda one: embed_unmodified(one, **few))
    print(f"A batch of {BATCH} x {TOKENS} tokens:")
    race(
        {
            f"unmodified, {fastest.dtype}": lambda: embed_unmodified(fastest, **batch),
            "npu, W8A8": lambda: encoder(**batch),
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
