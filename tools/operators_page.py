"""Rewrites the lists in docs/operators.md from the operators themselves."""

import textwrap
from pathlib import Path

import torch_npu  # noqa: F401 (it defines the operators)

from foothill import _C
from foothill._torch_npu.ops.missing import upstream_operators

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operators.md"
MARKER = "<!-- tools/operators_page.py writes what follows. -->\n"


def short(name: str) -> str:
    return f"`{name.removeprefix('npu::').replace('::', '.')}`"


def rows() -> list[str]:
    tuned: dict[str, bool] = {}
    gaps: dict[str, list[str]] = {}
    for name, is_tuned, lacks, limits, _ in _C.catalogue():
        if name.startswith("npu::") and name not in upstream_operators():
            continue  # A private part of another operator.
        tuned[name] = tuned.get(name, False) or is_tuned
        arguments = ", ".join(f"`{word.strip()}`" for word in lacks.split(",") if word)
        gaps.setdefault(name, []).extend(filter(None, (arguments, limits)))
    differentiable = {name for name, *_, autograd in _C.catalogue() if autograd}
    return [
        f"| {short(name)} | {'Tuned' if tuned[name] else 'Composed'} "
        f"| {'Yes' if name in differentiable else 'No'} | {'; '.join(dict.fromkeys(gaps[name]))} |"
        for name in sorted(tuned, key=lambda name: short(name).strip("`_").lower())
    ]


def lists() -> str:
    ours = {name for name, *_ in _C.catalogue()}
    missing = ", ".join(map(short, sorted(upstream_operators() - ours)))
    table = "\n".join(["| Operator | Kernel | Autograd | Lacks |", "|---|---|---|---|", *rows()])
    return f"\n## Implemented\n\n{table}\n\n## Missing\n\n{textwrap.fill(missing, 100)}\n"


def page() -> str:
    return PAGE.read_text().partition(MARKER)[0] + MARKER + lists()


if __name__ == "__main__":
    PAGE.write_text(page())
