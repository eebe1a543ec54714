"""Unmodified transformers and accelerate, on a tiny GPT-2 or, with --pretrained, on distilgpt2."""

import copy

import pytest
import torch

pytestmark = pytest.mark.usefixtures("checks")


@pytest.fixture
def model(request):
    import transformers

    if request.config.getoption("pretrained"):
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = transformers.GPT2Config(
        vocab_size=8000,
        n_embd=32,
        n_head=2,
        n_layer=2,
        initializer_range=0.2,
        bos_token_id=1,
        eos_token_id=1,
    )
    return transformers.GPT2LMHeadModel(config).eval()


# "The capital of France is", and "Once upon a time" after one token of padding.
PROMPTS = torch.tensor([[464, 3139, 286, 4881, 318], [0, 7454, 2402, 257, 640]])


@pytest.mark.parametrize("beams", [1, 3])
def test_transformers_generates_the_same_tokens(model, beams):
    def generate(device):
        prompts = PROMPTS.to(device)
        return model.to(device).generate(
            prompts,
            attention_mask=prompts != 0,
            min_new_tokens=20,
            max_new_tokens=20,
            num_beams=beams,
            no_repeat_ngram_size=2,
            pad_token_id=0,
        )

    expected, actual = generate("cpu"), generate("npu")
    assert actual.device.type == "npu" and len(expected.unique()) > 15
    assert actual.tolist() == expected.tolist()


def test_accelerate_picks_the_device_and_trains_as_on_the_cpu(model):
    import accelerate

    def losses(model, optimizer, batches, backward):
        for batch in batches:
            loss = model(batch, labels=batch).loss
            backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    def parts():
        trained = copy.deepcopy(model)
        batches = torch.utils.data.DataLoader(PROMPTS.repeat(4, 1), batch_size=2)
        return trained, torch.optim.AdamW(trained.parameters(), lr=1e-4), batches

    accelerator = accelerate.Accelerator()
    assert accelerator.device.type == "npu"
    expected = list(losses(*parts(), torch.Tensor.backward))
    actual = list(losses(*accelerator.prepare(*parts()), accelerator.backward))
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-1] < actual[0]


def test_libraries_take_their_usual_path_when_foothill_is_dormant(run_python):
    code = """
        import accelerate, transformers
        assert not transformers.utils.is_torch_npu_available()
        assert accelerate.Accelerator().device.type != "npu"
    """
    run_python(code, FOOTHILL="off")
