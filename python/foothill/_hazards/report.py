"""One report from the findings and the memory of many processes. Nothing here imports torch."""

import dataclasses
import linecache
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from foothill._support.terminal import Paint, counted, plain, printable, size

_WIDTH = 96
_TESTS_SHOWN = 3
_GAP = "incomplete"


@dataclasses.dataclass(frozen=True, order=True)
class Place:
    """What makes two findings the same one. A reason may name sizes, so it is no part of this."""

    filename: str
    line: int
    kind: str
    operator: str
    remedy: str

    @classmethod
    def of(cls, finding: Mapping[str, Any]) -> "Place":
        return cls(*(finding[field.name] for field in dataclasses.fields(cls)))


@dataclasses.dataclass
class _Tally:
    reason: str
    count: int = 0
    ranks: set[int] = dataclasses.field(default_factory=set)
    tests: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class Usage:
    """What one process did with the devices' memory, in bytes by device."""

    chip: str
    checks: str
    process: int
    capacity: int
    current: list[int]
    peak: list[int]


class Report:
    def __init__(self) -> None:
        self._tallies: dict[Place, _Tally] = {}
        self._usages: dict[object, Usage] = {}

    def __bool__(self) -> bool:
        """Whether any process used a device."""
        return bool(self._tallies or self._usages)

    def add_finding(self, finding: Mapping[str, Any]) -> None:
        """Takes the fields of a `Finding`, and perhaps a `rank` and a `test`."""
        tally = self._tallies.setdefault(Place.of(finding), _Tally(finding["reason"]))
        tally.count += finding["count"]
        if (rank := finding.get("rank")) is not None:
            tally.ranks.add(rank)
        if test := finding.get("test"):
            tally.tests.add(test)

    def add_gap(self, source: str, reason: str, remedy: str) -> None:
        """Says that findings were lost. It counts as a hazard, so that no reader sees none."""
        place = Place("<unknown>", 0, _GAP, source, remedy)
        self._tallies.setdefault(place, _Tally(f"hazards may be missing: {reason}")).count += 1

    @property
    def is_complete(self) -> bool:
        return all(place.kind != _GAP for place in self._tallies)

    def set_usage(self, source: object, usage: Usage) -> None:
        """Replaces what `source`, which stands for one process, gave before."""
        self._usages[source] = usage

    def as_data(self) -> dict[str, Any]:
        """The JSON of docs/commands.md. Within a version, keys may be added but must stay."""
        hazards = [
            {
                "kind": place.kind,
                "operator": place.operator,
                "file": place.filename,
                "line": place.line,
                "count": tally.count,
                "ranks": sorted(tally.ranks),
                "reason": tally.reason,
                "remedy": place.remedy,
            }
            for place, tally in sorted(self._tallies.items())
        ]
        return {
            "chips": self._distinct("chip"),
            "checks": self._distinct("checks"),
            "hazards": hazards,
            "notes": [],  # Version 1 has the key.
            "devices": list(self._devices()),
        }

    def as_lines(self, folder: Path, paint: Paint = plain) -> Iterator[str]:
        """Names the files under `folder` by their relative paths."""
        yield paint(self._headline(), "bold")
        for place, tally in sorted(self._tallies.items()):
            yield ""
            yield from _finding_lines(place, tally, folder, paint)
        if devices := list(self._devices()):
            yield ""
            yield paint("Peak memory", "bold")
            yield from map(_memory_line, devices)

    def _distinct(self, setting: str) -> list[str]:
        return sorted({getattr(usage, setting) for usage in self._usages.values()})

    def _devices(self) -> Iterator[dict[str, int]]:
        peaks: dict[int, list[tuple[int, int]]] = {}
        for usage in self._usages.values():
            for index, peak in enumerate(usage.peak):
                if peak:
                    peaks.setdefault(index, []).append((peak, usage.capacity))
        for index, seen in sorted(peaks.items()):
            peak, capacity = max(seen)
            yield {
                "index": index,
                "peak_bytes": peak,
                "capacity_bytes": capacity,
                "processes": len(seen),
            }

    def _headline(self) -> str:
        if not self:
            return "Foothill: no process put a tensor on an npu"
        parts = [counted(len(self._tallies), "hazard") if self._tallies else "no hazards"]
        if "off" in self._distinct("checks"):
            parts = [*parts, "but checks were off"]
        if not self.is_complete:
            parts.append("and the report is incomplete")
        chips = " and ".join(self._distinct("chip"))
        return f"Foothill{' on ' * bool(chips)}{chips}: {', '.join(parts)}"


def _finding_lines(place: Place, tally: _Tally, folder: Path, paint: Paint) -> Iterator[str]:
    path = Path(place.filename)
    name = str(path.relative_to(folder)) if path.is_relative_to(folder) else place.filename
    label = paint("hazard", "yellow")
    what = f"[{place.kind}] {place.operator}, {counted(tally.count, 'time')}"
    if tally.ranks:
        what += f", on rank{'s' * (len(tally.ranks) > 1)} {spans(tally.ranks)}"
    yield f"{paint(printable(f'{name}:{place.line}:'), 'bold')} {label} {printable(what)}"
    # Reading a script that came through a pipe would wait for ever.
    if os.path.isfile(path) and (code := linecache.getline(str(path), place.line).strip()):
        yield f"  | {printable(code[:_WIDTH])}{'...' * (len(code) > _WIDTH)}"
    yield from _paragraph("Reason", tally.reason)
    yield from _paragraph("Remedy", place.remedy)
    if tests := sorted(tally.tests):
        more = f" and {len(tests) - _TESTS_SHOWN:,} more" * (len(tests) > _TESTS_SHOWN)
        yield from _paragraph("Tests", ", ".join(tests[:_TESTS_SHOWN]) + more)


def _paragraph(title: str, text: str) -> list[str]:
    return textwrap.wrap(
        printable(" ".join(text.split())),
        _WIDTH,
        initial_indent=f"  {title + ':':8}",
        subsequent_indent=" " * 10,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _memory_line(device: Mapping[str, int]) -> str:
    peak, capacity, processes = device["peak_bytes"], device["capacity_bytes"], device["processes"]
    shared = f", the most in any one of {processes} processes" * (processes > 1)
    return (
        f"  npu:{device['index']}  {size(peak)} of {size(capacity)} ({peak / capacity:.0%}){shared}"
    )


def spans(numbers: Iterable[int]) -> str:
    """Such as "0-3,6"."""
    present = set(numbers)
    firsts = sorted(n for n in present if n - 1 not in present)
    lasts = sorted(n for n in present if n + 1 not in present)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
