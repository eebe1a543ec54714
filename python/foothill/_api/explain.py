"""`foothill.explain`."""

import collections
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from foothill import _startup

if TYPE_CHECKING:
    from foothill._torchair.passes.matcher import Finding


def explain(function: Callable[..., Any], *inputs: Any, config: Any = None) -> None:
    """Compiles and runs `function(*inputs)` once, and prints what fused and what nearly did.

    `config` is a `torchair.CompilerConfig`.
    """
    _startup.require("foothill.explain")
    from foothill._torch import dynamo, release
    from foothill._torchair import backend, compiler

    npu_backend = backend.torchair.get_npu_backend(compiler_config=config)
    uncompiled = dynamo.uncompiled(function)
    with compiler.collect_findings() as graphs:
        release.compile_apart(uncompiled, npu_backend, dynamic=False)(*inputs)

    findings = [finding for graph in graphs for finding in graph]
    missed = sum(finding.obstacle is not None for finding in findings)
    print(
        f"{len(graphs)} graph{'' if len(graphs) == 1 else 's'}: {len(findings) - missed} fused, "
        f"{missed} near miss{'' if missed == 1 else 'es'}"
    )
    # A model's layers share their lines, so equal findings are counted.
    counts = collections.Counter(findings)
    for finding in sorted(counts, key=lambda finding: finding.obstacle is not None):
        print(_describe(finding, counts[finding]))


def _describe(finding: "Finding", count: int) -> str:
    what = finding.what if count == 1 else f"{finding.what} ({count} times)"
    verdict = f"not fused: {what}: {finding.obstacle}" if finding.obstacle else f"fused: {what}"
    return f"{verdict}\n    {finding.where}" if finding.where else verdict
