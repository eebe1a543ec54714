"""Finds the code blocks of a Markdown page, and runs them.

A page's Python blocks run in order, in one namespace, in an empty folder. A comment on the line
before a block, such as `<!-- test: file=train.py ranks=2 -->`, says what else it needs:

    chip=NAME    It runs on that chip, and so do the blocks after it.
    file=NAME    It is saved under that name. pytest runs a `test_*.py`.
    raises=NAME  It must end in that exception.
    ranks=COUNT  It is a program of its own, and runs on that many ranks.
    output       It is text that the page's blocks must print, give or take line breaks.
"""

import contextlib
import dataclasses
import doctest
import os
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from foothill import _C

BLOCK = re.compile(
    r"^(?: *<!-- test:(?P<markers>[^\n]*)-->\n+)?"
    r"(?P<indent> *)```(?P<language>[^\n]*)\n(?P<text>.*?)^(?P=indent)```$",
    re.DOTALL | re.MULTILINE,
)


@dataclasses.dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    chip: str = ""
    file: str = ""
    raises: str = ""
    ranks: str = ""
    output: str | None = None

    @property
    def is_python(self):
        return self.language in ("py", "pycon", "python")


def blocks_of(page):
    text = page.read_text()
    return [
        Block(
            page,
            text.count("\n", 0, match.start("text")),
            match["language"],
            textwrap.dedent(match["text"]),
            **dict(marker.partition("=")[::2] for marker in (match["markers"] or "").split()),
        )
        for match in BLOCK.finditer(text)
    ]


def run_block(block, namespace):
    if block.chip:
        _C.use_chip(block.chip)
    source = doctest.script_from_examples(block.text) if block.language == "pycon" else block.text
    if block.file:
        Path(block.file).write_text(source)
    else:
        source = "\n" * block.line + source  # Tracebacks then show the page's own lines.
    if block.file.startswith("test_"):
        assert pytest.main(["-q", block.file]) == 0
        return
    with pytest.raises(Exception) if block.raises else contextlib.nullcontext() as caught:
        exec(compile(source, block.file or block.page, "exec"), namespace)
    if block.raises:
        assert block.raises in [kind.__name__ for kind in caught.type.__mro__], caught.value
        print(f"{caught.typename}: {caught.value}")


def run_program(blocks, log, variables):
    """The body of a new process. It works in the folder of `log`, and prints to that file."""
    os.chdir(log.parent)
    os.environ.update(variables)
    sys.path.insert(0, str(log.parent))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    for block in blocks:
        run_block(block, vars(main))
