"""A report as workflow commands, which GitHub Actions shows on the lines that they name."""

import os
from collections.abc import Iterator
from pathlib import Path

from foothill._hazards.report import Hazard, Report
from foothill._hazards.workspace import Workspace
from foothill._support.terminal import printable

_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(report: Report, here: Path) -> Iterator[str]:
    """One line for each hazard. None outside GitHub Actions."""
    if os.environ.get("GITHUB_ACTIONS") == "true":
        workspace = Workspace(here)
        yield from (_command(hazard, workspace) for hazard in report.hazards())


def _command(hazard: Hazard, workspace: Workspace) -> str:
    place = hazard.place
    path = workspace.find(place.filename)
    name = str(path or place.filename)
    properties = {"title": printable(f"Foothill: {place.kind} hazard in {place.operator}")}
    if path and not path.is_absolute() and printable(name) == name:
        properties = {"file": name, "line": str(max(place.line, 1))} | properties
    # The log shows only the message, so that names the place too.
    lines = [f"{name}:{place.line}: {hazard.summary}"]
    lines += (f"{title}: {text}" for title, text in hazard.details)
    message = "\n".join(map(printable, lines)).translate(_MESSAGE_ESCAPES)
    listed = ",".join(
        f"{k}={value.translate(_PROPERTY_ESCAPES)}" for k, value in properties.items()
    )
    return f"::{hazard.severity} {listed}::{message}"
