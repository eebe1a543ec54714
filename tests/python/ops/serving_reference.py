"""Definitions and inputs that the tests of the serving operators share."""

import math
import re

import pytest
import torch
from samples import find
from torch.utils._pytree import tree_map_only

BF16, FP16 = torch.bfloat16, torch.float16
every_half = pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)


def npu(values):
    return tree_map_only(torch.Tensor, torch.Tensor.npu, values)


def normal(*shape, dtype=FP16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def attend(q, k, v, scale, bias=None):
    """Float64 attention of (tokens, heads, width). Returns it and its log-sum-exp."""
    group = q.size(1) // k.size(1)
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("ind,jnd->nij", q.double(), k) * scale
    if bias is not None:
        scores = scores + bias
    blind = scores.eq(-math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return torch.einsum("nij,jnd->ind", weights, v), scores.detach().logsumexp(-1).T


def hiding(hidden):
    return torch.zeros(hidden.shape, dtype=torch.float64).masked_fill(hidden, -math.inf)


def causal(queries, keys):
    return hiding(torch.ones(queries, keys).triu(keys - queries + 1).bool())


def sequence_in(cache, pages, count):
    return cache[pages.long()].flatten(0, 1)[:count]


def assert_near(actual, exact, units=1.5):
    """The error's norm is within `units` roundings of the result's."""
    assert actual.shape == exact.shape
    error = (actual.detach().cpu().double() - exact.detach()).norm()
    assert error <= units * max(torch.finfo(actual.dtype).eps / 2, 1e-5) * exact.norm()


def check_refusal(samples, name, changes, message, error=RuntimeError):
    """Changes arguments of an operator's sample. The call must raise and write nothing."""
    operator, (args, kwargs) = find(name), samples[name]()
    names = (argument.name for argument in operator._schema.arguments)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    on_cpu = [key for key, x in arguments.items() if torch.is_tensor(x) and x.is_cpu]
    arguments |= {key: x if key in on_cpu else npu(x) for key, x in changes.items()}
    before = {key: x.clone() for key, x in arguments.items() if torch.is_tensor(x)}
    with pytest.raises(error, match=f"{name.split('.')[1]}: .*{re.escape(message)}"):
        operator(**arguments)
    assert all(torch.equal(arguments[key], x) for key, x in before.items())


def refusal_rows(rows):
    ids = [f"{name} {message}" for name, _, message in rows]
    return pytest.mark.parametrize(("name", "changes", "message"), rows, ids=ids)
