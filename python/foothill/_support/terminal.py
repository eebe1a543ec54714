"""Text for people: colour where it belongs, and other people's text made harmless."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from typing import TextIO, TypeAlias

Paint: TypeAlias = Callable[[str, str], str]

_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}
# GitHub's runner obeys `::` at the start of a line, and `##[` anywhere.
_COMMAND = re.compile(r"(?:^|[\r\n])[^\S\r\n]*:(?=:)|##\[")


def without_commands(text: str) -> str:
    """Spells out one character of each workflow command.

    Everywhere, since a job's container may not know that its output goes to GitHub.
    """
    return _COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", text)


def printable(text: str) -> str:
    """Spells out line breaks, escape codes and whatever else a terminal or a job's log obeys."""
    spelt = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return without_commands("".join(spelt))


def plain(text: str, style: str) -> str:
    return text


def painter(stream: TextIO) -> Paint:
    """What gives text a style if `stream` is a terminal that wants colour."""
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return plain
    return lambda text, style: f"\033[{_CODES[style]}m{text}\033[0m"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def print_error(message: str, command: str = "foothill") -> None:
    if sys.stderr is not None:
        label = painter(sys.stderr)("error:", "red")
        print(f"{command}: {label} {printable(' '.join(message.splitlines()))}", file=sys.stderr)


def print_loss(message: str) -> None:
    """Tells of lost output, and lets the program go on.

    Not a warning, which a filter could hide or turn into an exception.
    """
    with contextlib.suppress(OSError):  # Standard error may be on the same full disk.
        print_error(message)
