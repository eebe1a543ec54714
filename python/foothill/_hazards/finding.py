"""What is recorded of a hazard."""

import dataclasses

KINDS = ("dtype", "host-fallback", "argument", "stream", "kernel")


@dataclasses.dataclass(frozen=True)
class Finding:
    """One hazard at one line of the user's code."""

    kind: str
    operator: str
    reason: str
    remedy: str
    filename: str
    line: int
    count: int
