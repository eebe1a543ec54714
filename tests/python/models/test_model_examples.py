"""The examples' models against transformers': tiny ones or, with --pretrained, the real ones."""

import importlib
import re
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[3] / "examples" / "models"
SIZES = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with torch.inference_mode():
        yield importlib.import_module


def relative_error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def test_llama_matches_and_its_cache_changes_nothing(example):
    generate = example("generate")
    config = generate.transformers.LlamaConfig(
        **SIZES, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1
    )
    model = generate.transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(99, (1, 19))
    ours = generate.on_npu(model, torch.randint(99, (1, 30)))
    expected = model.double()(tokens).logits[0]
    for name, tolerance in {"bf16": 0.03, "W8A8": 0.1}.items():
        llama, prompt = ours[name], tokens[0].tolist()
        assert relative_error(llama.logits(prompt), expected) < tolerance
        llama.hidden(prompt[:-1], 0)
        last = llama.head(llama.hidden(prompt[-1:], 18)).cpu()
        assert relative_error(last, expected[-1:]) < tolerance
        assert llama.generate(prompt, 2)[0] == last.argmax()


def test_encoder_matches_with_padding(example):
    embed = example("embed")
    config = embed.transformers.BertConfig(**SIZES, num_attention_heads=4, initializer_range=0.1)
    model = embed.transformers.BertModel(config).eval()
    shown = (torch.arange(13) < torch.tensor([[13], [2], [7]])).long()
    batch = {"input_ids": torch.randint(99, (3, 13)), "attention_mask": shown}
    found = embed.Encoder(model, batch)(**batch)
    assert relative_error(found, embed.embed_unmodified(model.double(), **batch).double()) < 0.04


def test_pretrained_models_agree(request, example, monkeypatch, capsys):
    if not request.config.getoption("pretrained"):
        pytest.skip("needs --pretrained")
    monkeypatch.setattr("sys.argv", ["example", "--rounds=1"])
    example("embed").main()
    assert float(re.search(r"least (\S+)", capsys.readouterr().out)[1]) > 0.99
    example("generate").main()
    divergences = re.findall(r"KL divergence (\S+)", capsys.readouterr().out)
    assert len(divergences) == 2 and max(map(float, divergences)) < 0.05
