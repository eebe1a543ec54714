"""Runs PyTorch's OpInfo samples on the npu and on the CPU, and reports the entries that differ.

An entry agrees in a dtype if, for every sample that the CPU runs, the results, the gradients and
the in-place and out= forms lie on the npu and match at torch.testing's default tolerances.
A half-precision entry also agrees, and is counted apart, if it matches the CPU's float32 result.
Random and uninitialised results are compared by shape and dtype.

The npu runs in compatible mode, where GELU is exact. Where a chip differs from the CPU on purpose,
the samples or the comparison allow for that and for no more. The sweep fails at any other
difference that is not listed below.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = ("float32", "float16", "bfloat16")
# In rising order: the CPU runs no sample, the npu matches it, matches only its float32 result, or
# is only as near as another order of summation allows.
VERDICTS = ("skipped", "same", "finer", "reordered")

# These need CSR tensors, so the npu must refuse them.
UNSUPPORTED = ("sparse.mm.reduce", "sparse.sampled_addmm")
# These add in another order or dtype than on the CPU. Which of them then miss the default tolerance
# depends on the processor, so each is held to a looser one.
REORDERED = (
    *("matmul", "__rmatmul__", "mm", "bmm", "addmm*", "addbmm", "baddbmm", "einsum", "tensordot"),
    *("cov", "corrcoef", "linalg.*", "nn.functional.linear", "nn.functional.linear_cross_entropy*"),
    *("nn.functional.instance_norm", "nn.functional.scaled_dot_product_attention"),
    *("nn.functional.conv*", "nn.functional.cross_entropy", "nn.functional.normalize"),
    *("dist", "prod", "masked.prod", "stft"),
)
# As a share of a result's largest element, or of 1.
REORDERED_TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}
# Parts of the names of entries whose indices or statistics have another dtype on a chip.
OTHER_DTYPES = ("max_pool", "native_batch_norm", "native_layer_norm")

Form = Callable[[OpInfo, Any, Any, dict[str, Any]], Any]


def copied(value: Any, device: str) -> Any:
    """`value` on a device, with its strides. What a sample keeps on the CPU stays there."""
    if isinstance(value, str | torch.device) and str(value).startswith("npu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    source = value.detach()
    target = device if source.device.type == "npu" else "cpu"
    if source.layout != torch.strided or source.is_conj() or source.is_neg():
        return source.to(target, copy=True).requires_grad_(value.requires_grad)
    whole = source.new_empty(0).set_(source.untyped_storage()).to(target, copy=True)
    copy = whole.as_strided(source.shape, source.stride(), source.storage_offset())
    return copy.detach().requires_grad_(value.requires_grad)


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def with_gradients(op: OpInfo, first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    results = [r for r in tensors_in(op(first, *args, **kwargs)) if r.requires_grad]
    inputs = [t for t in tensors_in(first, args, kwargs) if t.requires_grad]
    # Small whole numbers, which every dtype holds exactly.
    weights = [(torch.arange(r.numel()) % 5 - 2).view(r.shape).to(r) for r in results]
    return torch.autograd.grad(results, inputs, weights, allow_unused=True)


@torch.no_grad()
def plain(op: OpInfo, first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(first, *args, **kwargs)


@torch.no_grad()
def in_place(op: OpInfo, first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op.inplace_variant(first, *args, **kwargs)
    return first


@torch.no_grad()
def into_out(op: OpInfo, first: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    results = op(first, *args, **kwargs)
    out = tree_map(lambda result: result.new_empty(0), results)
    op(first, *args, **kwargs, out=out)
    return out


def forms_of(op: OpInfo, differentiable: bool) -> Iterator[Form]:
    yield plain
    if differentiable:
        yield with_gradients
    if op.inplace_variant is not None:
        yield in_place
    if op.supports_out and op.name != "float_power":  # Its float32 result is refused as `out`.
        yield into_out


def run(form: Form, op: OpInfo, sample: SampleInput, device: str) -> Any:
    first, args, kwargs = tree_map(
        lambda value: copied(value, device), (sample.input, sample.args, sample.kwargs)
    )
    if device == "cpu" and "max_unpool" in op.name:  # Its samples have the npu's int32 indices.
        args = (args[0].long(),)
    return form(op, first, args, kwargs)


def run_in_float32(form: Form, op: OpInfo, sample: SampleInput, dtype: torch.dtype) -> Any:
    def widened(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype != dtype:
            return value
        return value.detach().float().requires_grad_(value.requires_grad)

    first, args, kwargs = tree_map(
        lambda value: widened(copied(value, "cpu")), (sample.input, sample.args, sample.kwargs)
    )
    return form(op, first, args, kwargs)


class RandomnessProbe(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The CPU's attention kernel is tagged, though it takes no dropout.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func):
            self.found = True
        return func(*args, **(kwargs or {}))


def has_no_fixed_values(op: OpInfo, sample: SampleInput) -> bool:
    with RandomnessProbe() as probe:
        run(plain, op, sample, "cpu")
    return probe.found or "empty" in op.name or op.name in ("resize_", "resize_as_")


def without_chip_differences(
    form: Form, op: OpInfo, sample: SampleInput, actual: Any, expected: Any
) -> tuple[Any, Any]:
    """Makes results comparable whose dtype or shape is another on a chip."""

    def like(ours: Any, theirs: Any) -> Any:
        if theirs is None:
            return ours
        # In inference, the CPU's batch norm saves empty statistics.
        return (ours[:0] if theirs.shape == (0,) else ours).to(theirs.dtype)

    is_cast = op.name in ("double", "to", "float_power") and isinstance(actual, torch.Tensor)
    if is_cast and (actual.dtype, expected.dtype) == (torch.float32, torch.float64):
        return actual, expected.float()
    if op.name in ("argmax", "argmin") and sample.kwargs.get("dim") is None:
        return actual.flatten(), expected.flatten()
    if op.name.endswith("binary_cross_entropy_with_logits") and form is with_gradients:
        return actual[0], expected[0]
    if any(part in op.name for part in OTHER_DTYPES):
        return tree_map(like, actual, expected), expected
    return actual, expected


def is_near(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    got, wanted = (t.detach().cpu().to_dense().to(torch.cdouble) for t in (actual, expected))
    largest = max([1.0, *wanted[wanted.isfinite()].abs().tolist()])
    return torch.allclose(got, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)


def distance(result: torch.Tensor, exact: torch.Tensor) -> float:
    return torch.linalg.vector_norm(result.detach().cpu().double() - exact.detach()).item()


def compare(form: Form, op: OpInfo, sample: SampleInput, expected: Any, dtype: torch.dtype) -> str:
    """Returns one of VERDICTS, or raises at a difference."""
    actual = run(form, op, sample, "npu")
    actual, expected = without_chip_differences(form, op, sample, actual, expected)
    inputs = tensors_in(sample.input, sample.args, sample.kwargs)
    may_leave = op.name == "to" or sample.kwargs.get("device") == "cpu"
    if inputs and all(t.device.type == "npu" for t in inputs) and not may_leave:
        devices = {t.device.type for t in tensors_in(actual)}
        assert devices <= {"npu"}, f"results are on {devices}"
    close = functools.partial(torch.testing.assert_close, equal_nan=True, check_device=False)
    try:
        close(actual, expected)
    except AssertionError:
        kinds = [[(t.shape, t.dtype) for t in tensors_in(side)] for side in (actual, expected)]
        assert kinds[0] == kinds[1], kinds
        if has_no_fixed_values(op, sample):
            return "same"
        if dtype != torch.float32:
            exact = tensors_in(run_in_float32(form, op, sample, dtype))
            with contextlib.suppress(AssertionError):
                for got, wanted in zip(tensors_in(actual), exact, strict=True):
                    close(got, wanted.to(got.dtype))
                return "finer"
        is_listed = any(fnmatch.fnmatchcase(op.full_name, pattern) for pattern in REORDERED)
        pairs = zip(tensors_in(actual), tensors_in(expected), strict=True)
        if is_listed and all(is_near(*pair, REORDERED_TOLERANCE[dtype]) for pair in pairs):
            return "reordered"
        if is_listed and dtype != torch.float32:
            # Where large terms cancel, the CPU's own result is rounding noise too.
            triples = zip(tensors_in(actual), tensors_in(expected), exact, strict=True)
            if all(distance(ours, true) <= 2 * distance(cpu, true) for ours, cpu, true in triples):
                return "reordered"
        raise
    return "same"


def check(op: OpInfo, dtype: torch.dtype, max_samples: int | None) -> str:
    """Returns one of VERDICTS, "unsupported", or else the first difference."""
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    verdict = "skipped"
    form: Form = plain
    try:
        samples = list(op.sample_inputs("npu", dtype, requires_grad=differentiable))
        for sample in samples[:: max(1, len(samples) // max_samples) if max_samples else 1]:
            for form in forms_of(op, differentiable):
                try:
                    expected = run(form, op, sample, "cpu")
                except Exception:
                    continue
                found = compare(form, op, sample, expected, dtype)
                verdict = max(verdict, found, key=VERDICTS.index)
    except Exception as error:
        if isinstance(error, NotImplementedError) and op.full_name in UNSUPPORTED:
            return "unsupported"
        return f"{form.__name__}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "listed as unsupported, but it ran" if op.full_name in UNSUPPORTED else verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run; all by default")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--part", default="0/1", help="I/N: every Nth entry, from the Ith")
    parser.add_argument("--max-samples", type=int, help="about this many samples of each entry")
    options = parser.parse_args()
    start, step = map(int, options.part.split("/"))
    ops = [op for op in op_db if not options.names or op.full_name in options.names][start::step]
    warnings.simplefilter("ignore")
    torch.get_device_module("npu").use_compatible_impl(True)

    passed = True
    for name in options.dtypes:
        dtype = getattr(torch, name)
        counts: collections.Counter[str] = collections.Counter()
        for op in ops:
            if dtype not in op.supported_dtypes("cpu"):
                continue
            verdict = check(op, dtype, options.max_samples)
            counts[verdict if verdict in (*VERDICTS, "unsupported") else "different"] += 1
            if verdict not in ("same", "skipped"):
                print(f"{op.full_name} {name} {verdict}", flush=True)
        del counts["skipped"]
        print(f"{name}: " + ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
        passed = passed and counts.total() > 0 and counts["different"] == 0
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
