"""The error for an operator that upstream has and Foothill lacks."""

import functools
from pathlib import Path

from foothill._torch import dispatcher


class MissingOperatorError(NotImplementedError, AttributeError):
    """An AttributeError too, so that `hasattr` stays truthful."""


@functools.cache
def upstream_operators() -> frozenset[str]:
    """Names such as "npu::npu_gelu"."""
    lines = Path(__file__).with_name("upstream_operators.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def no_such_name(owner: str, name: str, *namespaces: str) -> AttributeError:
    """The error for `owner.name`, where upstream keeps the operators of `namespaces`."""
    if any(f"{namespace}::{name}" in upstream_operators() for namespace in namespaces):
        return MissingOperatorError(
            f"{owner}.{name} is an operator of upstream's torch_npu that Foothill does not "
            "implement. docs/operators.md lists those that it does."
        )
    return AttributeError(f"module {owner!r} has no attribute {name!r}")


def _missing_from(namespace: str, name: str) -> AttributeError | None:
    is_upstreams = f"{namespace}::{name}" in upstream_operators()
    return no_such_name(f"torch.ops.{namespace}", name, namespace) if is_upstreams else None


def explain_in_torch_ops() -> None:
    for namespace in ("npu", "atb"):
        dispatcher.explain_missing(namespace, functools.partial(_missing_from, namespace))
