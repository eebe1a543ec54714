import re

import mindiesd
import pytest
import samples
import torch
import torch.nn.functional as F
from attention_reference import BF16, FP16, FP32, attend, check, operands
from mindiesd.layers.register_ops import _load_mindie_ops_library
from mindiesd.utils import ParametersInvalid
from mindiesd.utils.get_platform import NPUDevice, get_npu_device, is_a5_device

from foothill import HazardWarning

ops = torch.ops.mindiesd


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


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("affine", [False, True])
def test_norms(affine, dtype):
    x, scale, shift = (torch.randn(shape).to(dtype) for shape in [(2, 7, 33), (2, 33), (2, 1, 33)])
    parameters = [torch.randn(33), torch.randn(33).to(dtype)] if affine else [None, None]
    on_npu = [None if t is None else t.npu() for t in parameters]
    normal = F.layer_norm(
        x.double(), [33], *(None if t is None else t.double() for t in parameters), 0.1
    )
    statistics = (
        x.double().mean(-1, keepdim=True),
        (x.double().var(-1, correction=0, keepdim=True) + 0.1).rsqrt(),
    )
    modulated = normal * (1 + scale.double()[:, None]) + shift
    inputs = x.npu(), scale.npu(), shift.npu(), *on_npu, 0.1
    actual = [
        *ops.layernorm(x.npu(), [33], *on_npu, 0.1),
        *ops.adaln_v2(*inputs),
        ops.adaln(*inputs),
    ]
    for result, expected in zip(
        actual, [normal, *statistics, modulated, *statistics, modulated], strict=True
    ):
        assert result.dtype == dtype
        check(result, expected)
    assert torch.equal(inputs[0].cpu(), x)


def test_opcheck():
    x = torch.randn(2, 2, 6, 8).half().npu()
    torch.library.opcheck(ops.la_preprocess.default, (x, x, x, 4))
    torch.library.opcheck(ops.adaln.default, (x[0].transpose(0, 1), x[0, 0], x[0, 1]))
    torch.library.opcheck(ops.layernorm.default, (x.mT, [8, 6]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.la(x.float(), x, x), "query must be float16 or bfloat16"),
        (lambda x: ops.la(x, x[:, :, :0], x), "key must not be empty"),
        (lambda x: ops.la(x, x, x[:, :, :3]), "value must have shape [1, 2, 6, 8]"),
        (lambda x: ops.la(x, x, x, head_num=4), "query must have 4 heads"),
        (lambda x: ops.la(x, x, x, pre_tokens=6), "pre_tokens counts the padding"),
        (lambda x: ops.la(x, x, x, pre_tokens=-1), "pre_tokens counts the padding"),
        (lambda x: ops.la_preprocess(x, x, x, 0), "align_len must be positive"),
        (lambda x: ops.la_preprocess(x, x[:, :, :3], x), "key must have shape [1, 2, 6, 8]"),
        (lambda x: ops.adaln(x[0], x[0], x[0]), "scale must have shape [2, 8] or [2, 1, 8]"),
        (lambda x: ops.layernorm(x, [6]), "the shape of input must end in [6]"),
        (lambda x: ops.layernorm(x, [8], x), "weight must have shape [8]"),
        (lambda x: ops.layernorm(x, [8], impl_mode=3), "impl_mode must be 0, 1 or 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(RuntimeError, match=re.escape(message)):
        call(torch.zeros(1, 2, 6, 8).half().npu())


ROUTES = [
    {},
    {"fused": False},
    {"opt_mode": "static"},
    {"opt_mode": "manual", "layout": "BSH"},
    {"opt_mode": "manual", "op_type": "ascend_laser_attention"},
]


@pytest.mark.parametrize("route", ROUTES)
def test_true_shows_a_key(route):
    v = torch.tensor([1.0, 3.0]).reshape(1, 2, 1, 1).expand(-1, -1, -1, 16).half().npu()
    zero, lower = torch.zeros_like(v), torch.ones(2, 2).tril().bool().npu()
    assert mindiesd.attention_forward(zero, zero, v, **route)[0, :, 0, 0].tolist() == [2, 2]
    assert mindiesd.attention_forward(zero, zero, v, lower, **route)[0, :, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("head_first", [False, True])
def test_attention_forward(head_first, route):
    q, k, v = operands(2, 3, 3, 9, 21, 16, dtype=FP16 if "opt_mode" in route else FP32)
    shown = torch.rand(2, 1, 9, 21) < 0.7
    order = (1, 1) if head_first else (1, 2)
    out = mindiesd.attention_forward(
        *(t.transpose(*order).npu() for t in (q, k, v)), shown.npu(), head_first=head_first, **route
    )
    check(out.transpose(*order), attend(q, k, v, 0.25, ~shown))


def test_the_laser_route_pads_and_drops_the_mask(monkeypatch):
    monkeypatch.setenv("MINDIE_SD_FA_TYPE", "ascend_laser_attention")
    q, k, v = operands(1, 1, 1, 2050, 2060, 16, dtype=BF16)
    mask = torch.zeros(2050, 2060, dtype=torch.bool).npu()
    with pytest.warns(HazardWarning, match="ignores atten_mask"):
        out = mindiesd.attention_forward(
            q.npu(), k.npu(), v.npu(), mask, head_first=True, opt_mode="manual"
        )
    assert out.dtype == BF16
    check(out, attend(q, k, v, 0.25))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": [1]}, "key must be a Tensor"),
        ({"value": torch.ones(2, 2)}, "value must have 4 dimensions"),
        ({"scale": 1}, "scale must be a float"),
        ({"fused": 1}, "fused must be a bool"),
        ({"attn_mask": torch.ones(1, 1, 1, 2)}, "attn_mask must have shape [2, 2]"),
        ({"opt_mode": "fast"}, "opt_mode must be one of"),
        ({"opt_mode": "manual", "op_type": "flash"}, "op_type must be one of"),
        ({"opt_mode": "manual", "layout": "TND"}, "layout must be one of"),
        ({"opt_mode": "static"}, "The dtype of query for prompt_flash_attn"),
    ],
)
def test_bad_parameters(change, message):
    call = dict.fromkeys(["query", "key", "value"], torch.ones(1, 2, 1, 8).npu())
    with pytest.raises(ParametersInvalid, match=re.escape(f"Parameters invalid. {message}")):
        mindiesd.attention_forward(**call | change)


def test_the_platform(run_python):
    _load_mindie_ops_library()
    assert (get_npu_device(), is_a5_device()) == (NPUDevice.A2, False)
    code = """
        from mindiesd.utils.get_platform import is_a5_device
        import torch

        assert is_a5_device()
        torch.ops.mindiesd.la(*[torch.ones(1, 2, 4, 8).half().npu()] * 3)
    """
    assert (
        "la is not built for Ascend950PR"
        in run_python(code, status=1, FOOTHILL_CHIP="Ascend950PR").stderr
    )
    assert (
        "mindiesd is unavailable" in run_python("import mindiesd", status=1, FOOTHILL="off").stderr
    )


def adaln():
    return samples.call(samples.half(2, 3, 16), samples.half(2, 16), samples.half(2, 16))


SAMPLES = {
    "mindiesd.la": lambda: samples.call(*samples.half(3, 1, 2, 256, 128)),
    "mindiesd.la_preprocess": lambda: samples.call(*samples.half(3, 1, 6, 2, 8), 4),
    "mindiesd.adaln": adaln,
    "mindiesd.adaln_v2": adaln,
    "mindiesd.layernorm": lambda: samples.call(samples.half(3, 8), [8]),
}
