"""`foothill bench`."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path

from foothill._bench import report
from foothill._bench.cases import CASES, build
from foothill._bench.measure import measure
from foothill._machine import UsageError


def main(words: Sequence[str], rounds: int, json: Path | None, chart: Path | None) -> int:
    chosen = [name for name in CASES if all(word in name for word in words)]
    if not chosen:
        kinds = ", ".join(dict.fromkeys(name.split()[0] for name in CASES))
        raise UsageError(f"no case has {' and '.join(map(repr, words))} in its name; try {kinds}")
    if rounds < 1:
        raise UsageError(f"--rounds must be at least 1, but got {rounds}")
    for path in filter(None, (json, chart)):
        path.touch()  # A bad path should not cost a whole run.

    print(report.heading())
    results = []
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.closing(report.Progress(len(chosen))) as progress,
    ):
        for name in chosen:
            progress.start(name)
            results.append(measure(name, build(name), rounds))
            progress.finish(report.row(results[-1]))
    print(report.summary(results))
    if json:
        json.write_text(report.as_json(results))
    if chart:
        chart.write_text(report.as_svg(results))
    return int(not all(result.is_right for result in results))
