"""Unmodified DistilBERT as one graph: a tiny one or, with --pretrained, the real one."""

import torch
from torch.testing import assert_close

# "[CLS] paris is the [MASK] of france . [SEP]", and "[CLS] hello [MASK] . [SEP]" with padding.
TOKENS = torch.tensor(
    [[101, 3000, 2003, 1996, 103, 1997, 2605, 1012, 102], [101, 7592, 103, 1012, 102, 0, 0, 0, 0]]
)
CAPITAL = 3007


def test_distilbert_compiles_whole_and_matches_eager(request, compiler):
    import transformers

    pretrained = request.config.getoption("pretrained")
    if pretrained:
        name = "distilbert/distilbert-base-uncased"
        model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    else:
        config = transformers.DistilBertConfig(
            vocab_size=8000, dim=32, hidden_dim=64, n_heads=2, n_layers=2
        )
        model = transformers.DistilBertForMaskedLM(config)
    model.eval().npu()
    compiler.config.experimental_config.frozen_parameter = True
    compiled = compiler(model, dynamic=True)
    for tokens in (TOKENS[:, :7].contiguous().npu(), TOKENS.npu()):
        inputs = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
        with torch.no_grad():
            expected = model(**inputs).logits
            logits = compiled(**inputs).logits
        assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert len(compiler.graphs) == 1
    assert not pretrained or logits[0, 4].argmax() == CAPITAL
