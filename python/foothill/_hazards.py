"""How a hazard reaches the user: something that runs here, but may fail or go wrong on a chip."""

import warnings
from collections import defaultdict
from typing import Any

from foothill import _C


class HazardWarning(RuntimeWarning):
    """A hazard under FOOTHILL_CHECKS=warn."""


class HazardError(RuntimeError):
    """A hazard under FOOTHILL_CHECKS=strict, or one that the program cannot continue past."""


# What `warnings` has already shown for each file, so that a loop does not repeat it.
_shown: defaultdict[str, dict[Any, Any]] = defaultdict(dict)


def report(message: str, filename: str, line: int) -> None:
    """Does with a hazard at the user's line what FOOTHILL_CHECKS says."""
    level = _C.current_checks()
    if level == "strict":
        raise HazardError(message)
    if level == "warn":
        warnings.warn_explicit(message, HazardWarning, filename, line, registry=_shown[filename])
