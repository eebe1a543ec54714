"""Hazards: what runs here, but may fail or go wrong on a chip."""

from foothill._hazards.checks import (
    HazardError,
    HazardWarning,
    allow_hazards,
    clear_findings,
    findings,
)
from foothill._hazards.finding import Finding

__all__ = ["Finding", "HazardError", "HazardWarning", "allow_hazards", "clear_findings", "findings"]
