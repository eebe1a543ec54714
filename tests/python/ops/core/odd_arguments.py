"""Calls every operator with odd arguments: `odd_arguments.py CALLS [SEED [NAME ...]]`.

Each call must give a result or a Python exception, and an internal assert is neither. What the npu
refuses without reading an index or a length, the Meta kernel must refuse too. A call starts
from the operator's valid sample, so that it gets past the first checks, and then has one to three
arguments of its schema changed. It needs tests/python on PYTHONPATH.
"""

import faulthandler
import random
import re
import resource
import sys
import warnings

import torch
from refusals import on_meta
from releases import META_CHECKS_CONVOLUTIONS
from samples import find
from test_every_operator import OPERATORS, SAMPLES
from torch.utils._pytree import tree_leaves, tree_map_only

from foothill import _C

INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 23, 24, 29, 32, 64, 128]
INTEGERS += [285, 290, 292, 293, 296, 2**31 - 1, 2**31, 2**40, 2**62, 2**63 - 1]
FLOATS = [-1.0, 0.0, 1e-45, 0.5, 1.0, 1e39, float("inf"), float("nan")]
WORDS = ["", "BSH", "SBH", "BSND", "BNSD", "TND", "NTD", "pertensor", "perchannel", "floor", "%s\0"]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16]
DTYPES += [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.float8_e4m3fn]
# Refusals that rest on where a tensor lies or on a live group, which a meta tensor does not say.
NEEDS_MEMORY = re.compile(
    "same device|out of memory|share memory|single memory|zero tensor|live hccl group"
    "|size of the group|rank in the group|another pattern"
    "|bytes to rank|: rois (must name|times)|each centre"  # Counts of rows, and coordinates.
)


def odd_tensor(rng, own, others):
    """A tensor that differs from the sample's own, or from another argument, in one way."""
    like = (own if torch.is_tensor(own) else rng.choice(others)).detach()
    shape, dtype = list(like.shape), like.dtype
    change = rng.randrange(13)
    if change == 0 or own is None:
        dtype = rng.choice([dtype, *DTYPES])
    if change in (1, 2) and shape:
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 2, 3, 17, 64])
    elif change == 3:
        shape = [min(rng.choice([1, *shape]), 64) for _ in range(rng.randrange(5))]
    elif change == 4:
        shape = [1] * rng.randrange(8) + shape
    elif change == 5:
        shape = shape[rng.randrange(len(shape) + 1) :]
    limit = rng.choice([2, 10, 2**31])
    values = torch.randint(-limit * rng.randrange(2), limit, shape[:5] + [1] * len(shape[5:]))
    tensor = values.to(dtype).to(rng.choice(["npu"] * 12 + ["cpu", "npu:1", "meta"]))
    tensor = tensor.expand(shape)
    if change == 6 and tensor.dim() > 1:
        return tensor.mT.contiguous().mT
    if change == 7:
        return torch.stack([tensor, tensor], -1)[..., 1]
    if change == 8:
        return tensor[(slice(0, 1),) * tensor.dim()].expand(shape)
    if change == 10 and dtype not in (torch.bool, torch.float8_e4m3fn):
        return torch._neg_view(like if rng.random() < 0.5 else tensor)
    if change == 11:
        return torch._efficientzerotensor(shape, dtype=dtype, device=like.device)
    if change == 12:
        return rng.choice(others).detach()
    return None if change == 9 and rng.random() < 0.3 else tensor


def odd_value(rng, kind, own, tensors):
    if isinstance(kind, torch.OptionalType):
        return None if rng.random() < 0.1 else odd_value(rng, kind.getElementType(), own, tensors)
    if isinstance(kind, torch.ListType):
        items = list(own or [None])
        length = rng.choice([len(items), len(items), 0, 1, 2, 3])
        return [
            odd_value(rng, kind.getElementType(), items[i % len(items)], tensors)
            for i in range(length)
        ]
    if isinstance(kind, torch.TensorType):
        return odd_tensor(rng, own, tensors)
    choices = {
        "int": INTEGERS,
        "float": FLOATS,
        "number": FLOATS,
        "str": WORDS,
        "bool": [False, True],
    }
    return rng.choice(choices.get(str(kind), [own]))


def describe(value):
    if torch.is_tensor(value):
        return f"{value.dtype}{list(value.shape)}/{value.stride()}@{value.device}"
    return [describe(item) for item in value] if isinstance(value, list) else value


def holds_integers(value):
    leaves = tree_leaves(value)
    if torch.is_tensor(value):
        return not value.is_floating_point()
    return isinstance(value, list) and any(type(x) is int or holds_integers(x) for x in leaves)


def check_refusal(operator, positional, keywords, message):
    """It is no internal assert, and the Meta kernel refuses too unless it could not know."""
    assert "INTERNAL ASSERT FAILED" not in message, message
    names = (argument.name for argument in operator._schema.arguments)
    arguments = dict(zip(names, positional, strict=False)) | keywords
    words = set(re.findall(r"\w+", message))
    if NEEDS_MEMORY.search(message) or any(holds_integers(arguments.get(w)) for w in words):
        return
    if not META_CHECKS_CONVOLUTIONS and "Kernel size can't be greater" in message:
        return
    try:
        operator(
            *tree_map_only(torch.Tensor, on_meta, positional),
            **tree_map_only(torch.Tensor, on_meta, keywords),
        )
    except (RuntimeError, ValueError, TypeError, IndexError) as refusal:
        assert "INTERNAL ASSERT FAILED" not in str(refusal), refusal
    else:
        print(f"Only the npu refuses: {message.splitlines()[0]}", file=sys.stderr)


def exercise(name, calls, seed):
    """Returns how many calls gave a result."""
    operator, rng, results = find(name), random.Random(f"{name} {seed}"), 0
    schema = operator._schema.arguments
    for _ in range(calls):
        _C.use_chip("Ascend950PR" if hasattr(SAMPLES[name], "on_950") else "Ascend910B3")
        args, arguments = SAMPLES[name]()
        arguments |= {argument.name: value for argument, value in zip(schema, args, strict=False)}
        _C.use_chip(rng.choice(["Ascend910B3", "Ascend950PR"]))
        tensors = [value for value in arguments.values() if torch.is_tensor(value)] or [
            torch.ones(2)
        ]
        for argument in rng.choices(schema, k=rng.randint(1, 3)):
            arguments[argument.name] = odd_value(
                rng, argument.type, arguments.get(argument.name), tensors
            )
        positional = [
            arguments.pop(argument.name, argument.default_value)
            for argument in schema
            if not argument.kwarg_only
        ]
        print(
            name,
            describe(positional),
            {key: describe(v) for key, v in arguments.items()},
            flush=True,
        )
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            operator(*positional, **arguments)
            results += 1
        except (RuntimeError, ValueError, TypeError, IndexError) as refusal:
            check_refusal(operator, positional, arguments, str(refusal))
    return results


def main(calls, seed="0", *names):
    warnings.simplefilter("ignore")
    torch.manual_seed(int(seed))
    results = sum(exercise(name, int(calls), seed) for name in names or OPERATORS)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert peak < 2**31, f"{peak} bytes were in use"
    print(f"{results} of {int(calls) * len(names or OPERATORS)} calls gave a result")


if __name__ == "__main__":
    main(*sys.argv[1:])
