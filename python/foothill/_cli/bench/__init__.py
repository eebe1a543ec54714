"""`foothill bench`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from foothill._cli.bench import models, report
from foothill._cli.bench.cases import CASES, MODELS, build
from foothill._cli.bench.measure import measure
from foothill._support import files
from foothill._support.machine import UsageError

_NEEDS_TRANSFORMERS = "the whole models need transformers: pip install transformers"


def main(words: Sequence[str], rounds: int, json: Path | None, chart: Path | None) -> int:
    chosen = [name for name in CASES if all(word.lower() in name.lower() for word in words)]
    if not chosen:
        kinds = ", ".join(dict.fromkeys(name.split()[0] for name in CASES))
        raise UsageError(f"no case has {' and '.join(map(repr, words))} in its name; try {kinds}")
    lacking = [] if models.are_available() else [name for name in chosen if name in MODELS]
    chosen = [name for name in chosen if name not in lacking]
    if not chosen:
        raise UsageError(_NEEDS_TRANSFORMERS)
    if rounds < 1:
        raise UsageError(f"--rounds must be at least 1, but got {rounds}")
    for path in filter(None, (json, chart)):
        with _explaining_errors():
            files.check_writable(path)

    print(report.heading())
    results = []
    with (
        warnings.catch_warnings(),
        contextlib.closing(report.Progress(len(chosen))) as progress,
    ):
        warnings.simplefilter("ignore")
        for name in chosen:
            progress.start(name)
            results.append(measure(name, build(name), rounds))
            progress.finish(report.row(results[-1]))
    print(report.summary(results))
    if lacking:
        print(f"Left out: {_NEEDS_TRANSFORMERS}")
    with _explaining_errors():
        if json:
            files.write_whole(json, report.as_json(results))
        if chart:
            files.write_whole(chart, report.as_svg(results))
    return int(not all(result.is_right for result in results))


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write '{error.filename}': {error.strerror}") from None
