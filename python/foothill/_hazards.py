"""How a hazard reaches the user: something that runs here, but may fail or go wrong on a chip."""

import contextlib
import contextvars
import dataclasses
import threading
import warnings
from collections.abc import Iterator

from foothill import _C

KINDS = ("dtype", "host-fallback", "argument", "stream", "kernel", "result")


class HazardWarning(RuntimeWarning):
    """A hazard under FOOTHILL_CHECKS=warn."""


class HazardError(RuntimeError):
    """A hazard under FOOTHILL_CHECKS=strict, or one that the program cannot continue past."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """One hazard at one line of the user's code. A note is a result that merely differs."""

    kind: str
    is_note: bool
    operator: str
    reason: str
    remedy: str
    filename: str
    line: int
    count: int


_allowed = contextvars.ContextVar[frozenset[str]]("allowed_hazards", default=frozenset())
_lock = threading.RLock()
_findings: dict[tuple[object, ...], Finding] = {}
# The warning filters under which each line has warned. Python's own registry forgets a line
# whenever a library enters `catch_warnings`. This forgets it only under other filters, as in the
# next test.
_warned: dict[tuple[object, ...], object] = {}


def findings() -> list[Finding]:
    """All that this process has met, in order of first sight."""
    with _lock:
        return list(_findings.values())


def clear_findings() -> None:
    with _lock:
        _findings.clear()
        _warned.clear()


@contextlib.contextmanager
def allow_hazards(*kinds: str) -> Iterator[None]:
    """Neither reports nor records hazards of the given kinds, or of any kind if none is given.

    It holds for the calling thread, and can decorate a function.
    """
    for kind in kinds:
        if kind not in KINDS:
            raise ValueError(
                f"allow_hazards: each kind must be one of {', '.join(KINDS)}, but got {kind!r}"
            )
    token = _allowed.set(_allowed.get().union(kinds or KINDS))
    try:
        yield
    finally:
        _allowed.reset(token)


def record(finding: Finding) -> bool:
    """Counts a finding, unless checks are off or it is allowed. Returns whether it did."""
    if finding.kind in _allowed.get() or _C.current_checks() == "off":
        return False
    # A reason may name sizes or addresses, which differ from call to call.
    key = (finding.kind, finding.operator, finding.remedy, finding.filename, finding.line)
    with _lock:
        if known := _findings.get(key):
            finding = dataclasses.replace(known, count=known.count + finding.count)
        _findings[key] = finding
    return True


def report(finding: Finding, message: str) -> None:
    """Does with a finding what FOOTHILL_CHECKS says."""
    if not record(finding) or finding.is_note:
        return
    if _C.current_checks() == "strict":
        raise HazardError(message)
    # One line of a kernel can race with several others, and each is a fault of its own.
    place = (finding.filename, finding.line, message if finding.kind == "kernel" else None)
    if _warned.get(place) is not warnings.filters:
        warnings.warn_explicit(message, HazardWarning, finding.filename, finding.line)
        _warned[place] = warnings.filters
