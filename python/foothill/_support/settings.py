"""Settings and options as people type them. src/support/settings.cpp does the same for C++."""

import os


def trimmed(text: str) -> str:
    """Without the spaces and the pair of quotes around it, which an env file leaves there."""
    text = text.strip()
    is_quoted = len(text) >= 2 and text[0] == text[-1] and text[0] in "\"'"
    return text[1:-1].strip() if is_quoted else text


def read(variable: str) -> str:
    """Empty if it is unset or blank."""
    return trimmed(os.environ.get(variable, ""))


def file_name(text: str) -> str:
    """A shell leaves the tilde in `--option=~/name`."""
    return os.path.expanduser(trimmed(text))
