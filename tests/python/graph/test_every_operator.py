"""Every operator can be compiled. A new operator fails here until it has a sample."""

import pytest
import torch
import torch_npu
from samples import NZ, call, find, half, int8, int32, nz, samples_of_families, single, trained
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

OPERATORS = sorted(
    name.replace("::", ".")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith(("npu::", "atb::", "mindiesd::"))
)

# Upstream's schemas for these hide something from opcheck, so they are compared with eager mode.
HIDDEN = {
    "npu.get_npu_format": "a run-time integer",
    "npu.npu_format_cast": "may return its input",
    "npu.npu_format_cast.Tensor": "may return its input",
    "npu.npu_format_cast_.acl_format": "replaces its input's storage",
    "npu.npu_fusion_attention": "run-time integers",
    "npu.npu_fusion_attention_v3.out": "returns its out tensors",
    "npu.npu_fusion_attention_grad_v3.out": "returns its out tensors",
    "npu.npu_fused_infer_attention_score.out": "returns its out tensors",
    "npu.npu_fused_infer_attention_score_v2.out": "returns its out tensors",
}


def added_norm(*more, **kwargs):
    return call(half(3, 32), half(3, 32), half(32), *more, **kwargs)


def qkv(tokens=5):
    return half(2, 2, tokens, 16), half(2, 2, 7, 16), half(2, 2, 7, 16)


def attention(*more, **kwargs):
    return call(*qkv(), 2, "BNSD", *more, **kwargs)


def attention_with_dropout():
    return call(*map(trained, qkv()), 2, "BNSD", keep_prob=0.6)


def attention_gradient(**kwargs):
    inputs = qkv()
    out, most, total, *_ = torch_npu.npu_fusion_attention(*inputs, 2, "BNSD")
    saved = {"attention_in": out, "softmax_max": most, "softmax_sum": total}
    return call(*inputs, half(*out.shape), 2, "BNSD", **saved, **kwargs)


def inference(heads="num_heads", tokens=5, **kwargs):
    return call(*qkv(tokens), input_layout="BNSD", **{heads: 2}, **kwargs)


def inference_output(heads):
    return call(*qkv()[::2], input_layout="BNSD", **{heads: 2})


def into_out(name, plain=None):
    """The sample of an operator's `out` form, from that of its plain form."""
    args, kwargs = (plain or SAMPLES[name])()
    results = find(name)(*args, **kwargs)
    out = [single(0) if result is None else torch.zeros_like(result) for result in results]
    return args, kwargs | {"out": out}


def adaln():
    return call(half(2, 3, 16), half(2, 16), half(2, 16))


def rotary():
    return half(2, 3, 2, 8), half(1, 3, 1, 8), half(1, 3, 1, 8)


def query_and_key():
    return call(half(3, 4, 64), half(3, 2, 64), half(3, 1, 64), half(3, 1, 64), "TND", "half")


def experts(group_list, **kwargs):
    return call([half(5, 8)], [half(2, 8, 6)], group_list=group_list, split_item=2, **kwargs)


def choices():
    return int32([1, 0], [2, 1])


def rows():
    return int32(1, 0, 3, 2)


SAMPLES = {
    "npu.empty_with_format": lambda: call([0, 3], device=torch.device("npu"), acl_format=NZ),
    "npu.get_npu_format": lambda: call(nz(4, 4)),
    "npu.npu_format_cast": lambda: call(trained(half(4, 4)), NZ),
    "npu.npu_format_cast.Tensor": lambda: call(trained(half(4, 4)), nz(4, 4)),
    "npu.npu_format_cast_": lambda: call(half(4, 4), half(4, 4)),
    "npu.npu_format_cast_.acl_format": lambda: call(half(4, 4), NZ),
    "npu.npu_dtype_cast": lambda: call(trained(single(4, 4)), torch.float16),
    "npu._npu_dtype_cast": lambda: call(trained(single(4, 4)), torch.float16),
    # Norms
    "npu.npu_rms_norm": lambda: call(trained(half(3, 32)), trained(half(32))),
    "npu.npu_rms_norm_backward": lambda: added_norm(single(3, 1)),
    "npu.npu_add_rms_norm": added_norm,
    "npu.npu_add_rms_norm_cast": added_norm,
    "npu.npu_add_rms_norm_quant": lambda: added_norm(single(32), None),
    "npu.npu_add_rms_norm_dynamic_quant": added_norm,
    # Quantisers
    "npu.npu_quantize": lambda: call(half(3, 8), single(8), None, torch.qint8),
    "npu.npu_anti_quant": lambda: call(int8(3, 8), single(8)),
    "npu.npu_dynamic_quant": lambda: call(half(3, 8)),
    "npu.npu_dynamic_quant_asymmetric": lambda: call(half(3, 8)),
    "npu.npu_dynamic_block_quant": lambda: call(half(3, 200)),
    "npu.npu_grouped_dynamic_block_quant": lambda: call(half(5, 200), int32(2, 5)),
    "npu.npu_dynamic_mx_quant": lambda: call(half(3, 96)),
    "npu.npu_dynamic_mx_quant_with_dual_axis": lambda: call(half(40, 96)),
    "npu.npu_dynamic_block_mx_quant": lambda: call(half(40, 96)),
    "npu.npu_grouped_dynamic_mx_quant": lambda: call(half(70, 6), int32(30, 70)),
    "npu.npu_anti_mx_quant": lambda: call(
        *torch_npu.npu_dynamic_mx_quant(half(3, 128)), src_type=torch_npu.float4_e2m1fn_x2
    ),
    "npu.npu_trans_quant_param": lambda: call(single(8), single(8)),
    "npu.npu_convert_weight_to_int4pack": lambda: call(int8(4, 16).int()),
    # Matmuls
    "npu.npu_quant_matmul": lambda: call(int8(3, 8), int8(8, 5), single(5)),
    "npu.npu_quant_matmul_gelu": lambda: call(int8(3, 8), int8(8, 5), single(3), single(5)),
    "npu.npu_weight_quant_batchmatmul": lambda: call(half(3, 8), int8(8, 5), half(5)),
    "npu.npu_transpose_batchmatmul": lambda: call(half(2, 3, 16), half(2, 16, 32)),
    # Activations and rotary embedding
    "npu.npu_swiglu": lambda: call(trained(half(3, 8))),
    "npu.npu_swiglu_backward": lambda: call(half(3, 4), half(3, 8)),
    "npu.npu_gelu": lambda: call(trained(half(3, 8)), approximate="tanh"),
    "npu.npu_gelu_backward": lambda: call(half(3, 8), half(3, 8)),
    "npu.fast_gelu": lambda: call(trained(half(3, 8))),
    "npu.npu_fast_gelu": lambda: call(trained(half(3, 8))),
    "npu.npu_fast_gelu_backward": lambda: call(half(3, 8), half(3, 8)),
    "npu.npu_rotary_mul": lambda: call(*map(trained, rotary())),
    "npu.npu_rotary_mul_backward": lambda: call(half(2, 3, 2, 8), *rotary(), "interleave"),
    "npu.npu_apply_rotary_pos_emb": query_and_key,
    "npu._rotate_in_place": query_and_key,
    # Mixtures of experts
    "npu.npu_grouped_matmul": lambda: experts(int32(2, 5).long(), group_type=0),
    "npu.npu_grouped_matmul.List": lambda: experts([2, 5]),
    "npu.npu_moe_gating_top_k_softmax": lambda: call(half(3, 8), k=2),
    "npu.npu_moe_gating_top_k": lambda: call(trained(half(3, 8)), 2, group_count=2),
    "npu.npu_moe_gating_top_k_backward": lambda: call(single(2, 8), half(2, 2), choices()),
    "npu.npu_moe_init_routing_v2": lambda: call(half(2, 8), choices(), expert_num=3),
    "npu.npu_moe_token_permute": lambda: call(trained(half(2, 8)), choices()),
    "npu.npu_moe_token_permute_grad": lambda: call(half(2, 8), half(4, 8), choices(), rows()),
    "npu.npu_moe_token_permute_grad_v2": lambda: call(half(4, 8), rows(), 2, torch.float16, 2),
    "npu.npu_moe_token_unpermute": lambda: call(trained(half(4, 8)), rows(), trained(half(2, 2))),
    "npu.npu_moe_token_unpermute_grad": lambda: call(half(4, 8), half(2, 8), rows(), half(2, 2)),
    "npu.npu_moe_token_unpermute_grad_v2": lambda: call(half(4, 8), rows(), 4, torch.float16),
    # Updates
    "npu.npu_apply_adam_w.out": lambda: call(
        *[0.5] * 7, single(4), None, False, False, out=[single(4), single(4), single(4)]
    ),
    # Attention for training
    "npu.npu_fusion_attention": attention_with_dropout,
    "npu.npu_fusion_attention_grad": attention_gradient,
    "npu.npu_fusion_attention_v3": attention_with_dropout,
    "npu.npu_fusion_attention_v3.out": lambda: into_out("npu.npu_fusion_attention_v3", attention),
    "npu.npu_fusion_attention_grad_v3": attention_gradient,
    "npu.npu_fusion_attention_grad_v3.out": lambda: into_out("npu.npu_fusion_attention_grad_v3"),
    "npu._npu_fusion_attention_v3_get_max_workspace": attention,
    "npu._npu_fusion_attention_v3_infer_output": attention,
    "npu._npu_fusion_attention_grad_v3_get_max_workspace": attention_gradient,
    "npu._npu_fusion_attention_grad_v3_infer_output": lambda: call(*qkv()),
    "npu._npu_dropout_gen_mask.Tensor": lambda: call(half(2), [4, 64], 0.5, 1, 0),
    # Attention for inference
    "npu.npu_prompt_flash_attention": inference,
    "npu.npu_incre_flash_attention": lambda: inference(tokens=1),
    "npu.npu_fused_infer_attention_score": inference,
    "npu.npu_fused_infer_attention_score.out": lambda: into_out(
        "npu.npu_fused_infer_attention_score"
    ),
    "npu.npu_fused_infer_attention_score_v2": lambda: inference("num_query_heads"),
    "npu.npu_fused_infer_attention_score_v2.out": lambda: into_out(
        "npu.npu_fused_infer_attention_score_v2"
    ),
    "npu._npu_fused_infer_attention_score_get_max_workspace": inference,
    "npu._npu_fused_infer_attention_score_v2_get_max_workspace": lambda: inference(
        "num_query_heads"
    ),
    "npu._npu_fused_infer_attention_score_infer_output": lambda: inference_output("num_heads"),
    "npu._npu_fused_infer_attention_score_v2_infer_output": lambda: inference_output(
        "num_query_heads"
    ),
    # MindIE-SD
    "mindiesd.la": lambda: call(*half(3, 1, 2, 256, 128)),
    "mindiesd.la_preprocess": lambda: call(*half(3, 1, 6, 2, 8), 4),
    "mindiesd.adaln": adaln,
    "mindiesd.adaln_v2": adaln,
    "mindiesd.layernorm": lambda: call(half(3, 8), [8]),
} | samples_of_families()
HIDDEN |= {name: sample.hides for name, sample in SAMPLES.items() if hasattr(sample, "hides")}


def sample(name, request):
    assert name in SAMPLES, f"{name} needs a sample in the SAMPLES of its test file"
    if getattr(SAMPLES[name], "on_950", "mx_quant" in name or "grouped" in name):
        request.getfixturevalue("ascend950")
    return SAMPLES[name]()


def needs_gradient(arguments):
    return [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in HIDDEN])
def test_opcheck(name, request):
    operator, (args, kwargs) = find(name), sample(name, request)
    checks = ["test_schema", "test_faketensor"]
    if not name.endswith("_infer_output"):  # Uninitialised results cannot be compared.
        checks.append("test_aot_dispatch_dynamic")
    torch.library.opcheck(operator, args, kwargs, test_utils=checks)
    # opcheck's fourth check takes only PyTorch's own devices. This is what it asks.
    if needs_gradient(args):
        keys = ("Autograd", "AutogradPrivateUse1", "CompositeImplicitAutograd")
        assert any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), k) for k in keys)


@pytest.mark.parametrize("name", [name for name in OPERATORS if name in HIDDEN])
def test_compiled_equals_eager(name, request):
    operator = find(name)

    def function(args, kwargs):
        result = operator(*args, **kwargs)
        return result, (result[0] if isinstance(result, tuple) else result) * 2

    def observe(run):
        inputs = sample(name, request)
        result, doubled = run(*inputs)
        leaves = needs_gradient(inputs)
        gradients = torch.autograd.grad(doubled.sum(), leaves) if leaves else ()
        tensors = [leaf for leaf in tree_leaves((inputs, result)) if torch.is_tensor(leaf)]
        tiled = [torch_npu.get_npu_format(tensor) == NZ for tensor in tensors]
        return result, doubled, gradients, tensors, tiled

    runs = []
    for run in (function, torch.compile(function, backend="npu")):
        torch.manual_seed(1)
        # A seed or an offset that was traced as a constant would show the second time.
        runs.append([observe(run), observe(run)])
    assert_close(*runs, rtol=0, atol=0)
