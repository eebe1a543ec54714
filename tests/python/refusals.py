"""The one way to test that an operator refuses a call."""

import re

import pytest
import torch
from samples import find
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only


class OfValues(str):
    """A message that rests on what a meta tensor lacks: elements, an address or a format."""


def refusals(names, rows):
    """Parametrises a test over rows that end in a message, which names the case."""
    return pytest.mark.parametrize(names, rows, ids=[row[-1] for row in rows])


def on_meta(tensor):
    if tensor.device.type != "npu":
        return tensor
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return meta.requires_grad_(tensor.requires_grad)


def bits(arguments):
    tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and not x.is_meta]
    dense = (
        x.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format) for x in tensors
    )
    return [x.reshape(-1).view(torch.uint8) for x in dense]


def assert_refuses(name, arguments, message, error=RuntimeError):
    """The operator raises, names itself, and writes nothing. Its Meta kernel raises the same."""
    operator = find(name)
    pattern = f"{operator.overloadpacket.__name__}: .*{re.escape(message)}"
    before = bits(arguments)
    with pytest.raises(error, match=pattern):
        operator(**arguments)
    assert_close(bits(arguments), before, rtol=0, atol=0)
    if not isinstance(message, OfValues):
        with pytest.raises(error, match=pattern):
            operator(**tree_map_only(torch.Tensor, on_meta, arguments))
