import pytest
import torch
import torch.nn.functional as F
from attention_reference import BF16, FP16, FP32, attend, check, on_npu, operands
from refusals import assert_refuses, refusals
from samples import call, half

from foothill import HazardError, HazardWarning

ops = torch.ops.mindiesd

SAMPLES = {
    "mindiesd.la": lambda: call(*half(3, 1, 2, 256, 128)),
    "mindiesd.la_preprocess": lambda: call(*half(3, 1, 6, 2, 8), 4),
}


@pytest.mark.parametrize("padding", [2**31 - 1, 0, 1, 200])
def test_la_hides_the_padding_that_pre_tokens_counts(tier, padding):
    q, k, v = operands(1, 2, 1, 256, 256, 128)
    mask = torch.ones(256, 256).bool().npu()
    with pytest.warns(HazardWarning, match="ignores atten_mask"):
        lse, out = ops.la(
            q.npu(), k.npu(), v.npu(), mask, scale_value=0.0884, keep_prob=0.5, pre_tokens=padding
        )
    keys, scale = 256 - padding % (2**31 - 1), torch.tensor(0.0884).half().item()
    assert out.dtype == FP32
    check(out, attend(q, k[:, :, :keys], v[:, :, :keys], scale), FP16)
    assert lse.shape == (1, 2, 256) and lse.isnan().all()


def test_la_preprocess():
    inputs = [t.transpose(1, 2) for t in operands(2, 3, 3, 5, 9, 16, dtype=BF16)]
    for actual, given, padding in zip(
        ops.la_preprocess(*(t.npu() for t in inputs), 4), inputs, (3, 3, 3), strict=True
    ):
        assert actual.is_contiguous()
        torch.testing.assert_close(
            actual.cpu(), F.pad(given.transpose(1, 2).half(), (0, 0, 0, padding)), rtol=0, atol=0
        )


def test_la_takes_whole_blocks(checks):
    with pytest.raises(HazardError, match="lengths in multiples of 256"):
        ops.la(*half(3, 1, 2, 100, 128))


X = torch.zeros(1, 2, 6, 8).half()
OPERANDS = dict.fromkeys(["query", "key", "value"], X)


@refusals(
    ("name", "change", "message"),
    [
        ("la", {"query": X.float()}, "query must be float16 or bfloat16"),
        ("la", {"key": X[:, :, :0]}, "key must not be empty"),
        ("la", {"value": X[:, :, :3]}, "value must have shape [1, 2, 6, 8]"),
        ("la", {"head_num": 4}, "query must have 4 heads"),
        ("la", {"pre_tokens": 6}, "pre_tokens counts the padding"),
        ("la", {"pre_tokens": -1}, "but got -1"),
        ("la_preprocess", {"align_len": 0}, "align_len must be from 1"),
        ("la_preprocess", {"key": X[:, :, :3]}, "key must have shape [1, 2, 6, 8]"),
    ],
)
def test_bad_input(name, change, message):
    assert_refuses(f"mindiesd.{name}", on_npu(OPERANDS | change), message)


def test_the_950_lacks_la(ascend950):
    assert_refuses("mindiesd.la", on_npu(OPERANDS), "needs an Ascend 910B or 910_93")
