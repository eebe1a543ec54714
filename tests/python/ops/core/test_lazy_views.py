"""Every operator reads and writes the values of a tensor, however its bytes hold them."""

import sys

import pytest
import torch
import torch_npu
from samples import NZ, find, half
from test_every_operator import OPERATORS, SAMPLES, sample
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

SIGNED = (torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.int32, torch.int64)
# These tell of a tensor's storage, or leave their results uninitialised.
OF_STORAGE = ("_infer_output", "get_storage_size", "npu_change_data_ptr")
OF_VALUES = [name for name in OPERATORS if not name.endswith(OF_STORAGE)]


def is_plain(x):
    return x.dtype in SIGNED and (x.is_cpu or torch_npu.get_npu_format(x) != NZ)


def negated_view(x):
    """The same values, as a lazy negation of their opposites."""
    if not is_plain(x):
        return x
    return torch._neg_view(x.detach().neg()).requires_grad_(x.requires_grad)


def outcome(name, request, change):
    """The results of the sample with changed tensors, and those tensors afterwards."""
    torch.manual_seed(0)
    args, kwargs = tree_map_only(torch.Tensor, change, sample(name, request))
    results = find(name)(*args, **kwargs)
    return [x.detach().cpu() for x in tree_leaves((results, args, kwargs)) if torch.is_tensor(x)]


def as_bytes(tensors):
    return [x.view(torch.uint8) if x.element_size() == 1 else x for x in tensors]


@pytest.mark.parametrize("name", OF_VALUES)
def test_negated_views(name, request):
    lazy, plain = (outcome(name, request, change) for change in (negated_view, lambda x: x))
    assert_close(as_bytes(lazy), as_bytes(plain), rtol=0, atol=0, equal_nan=True)


def written_arguments(name):
    arguments = find(name)._schema.arguments
    return [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]


# A change of format moves its argument to new memory.
WRITERS = [name for name in OF_VALUES if written_arguments(name) and "acl_format" not in name]


def zero_tensor(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device)


def expanded(x):
    return x.detach().as_strided(x.shape, [0] * x.dim())


@pytest.mark.parametrize("change", [zero_tensor, expanded])
@pytest.mark.parametrize("name", WRITERS)
def test_a_written_argument_needs_memory_of_its_own(name, change, request):
    args, kwargs = sample(name, request)
    names = (argument.name for argument in find(name)._schema.arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    for written in written_arguments(name):
        changed = arguments | {written: tree_map_only(torch.Tensor, change, arguments[written])}
        with pytest.raises(RuntimeError, match="is written|immutable|single memory location"):
            find(name)(**changed)


def test_an_operator_without_results_keeps_its_arguments_alive():
    (query, *others), options = SAMPLES["atb._npu_flash_attention_unpad"]()
    out = options["out"]
    before = query._use_count(), sys.getrefcount(query)
    torch_npu._npu_flash_attention_unpad(query, *others, torch._neg_view(out))
    assert (query._use_count(), sys.getrefcount(query)) == before
    expected = torch.empty_like(out)
    torch_npu._npu_flash_attention_unpad(query, *others, expected)
    assert torch.equal(out, -expected)


def test_the_imaginary_part_of_a_conjugate_is_written_through():
    numbers = torch.zeros(3, 2, dtype=torch.complex64).npu()
    target, version = numbers.conj().imag, numbers._version
    updates, index = torch.tensor([[1.0, 2.0]]).npu(), torch.tensor([[1]]).npu()
    assert torch_npu.npu_scatter_nd_update_(target, index, updates) is target
    assert numbers.cpu().imag.tolist() == [[0, 0], [-1, -2], [0, 0]]
    assert numbers._version > version


def test_a_zero_tensor_is_read_as_zeros():
    x, gamma = half(3, 8), half(8)
    lazy, plain = (
        torch_npu.npu_add_rms_norm(x, zeros, gamma) for zeros in (zero_tensor(x), x.new_zeros(3, 8))
    )
    assert_close(lazy, plain, rtol=0, atol=0)
