"""Every operator can be compiled. A new operator fails here until it has a sample."""

import pytest
import torch
import torch_npu
from samples import NZ, call, find, half, int32, samples_of_families, single, trained
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

OPERATORS = sorted(
    name.replace("::", ".")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith(("npu::", "atb::", "mindiesd::"))
)


def experts(group_list, **kwargs):
    return call([half(5, 8)], [half(2, 8, 6)], group_list=group_list, split_item=2, **kwargs)


def choices():
    return int32([1, 0], [2, 1])


def rows():
    return int32(1, 0, 3, 2)


SAMPLES = {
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
} | samples_of_families()
# Upstream's schemas for these hide something from opcheck, so they are compared with eager mode.
HIDDEN = {name: sample.hides for name, sample in SAMPLES.items() if hasattr(sample, "hides")}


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
