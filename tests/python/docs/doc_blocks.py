"""Finds the code blocks of a Markdown page, and runs them.

A page's blocks run in order, in a folder that holds only a copy of `examples/`. Its Python blocks
share one namespace. A `console` block is a `$ command` and all that it must print, where `...`
stands for any text. Line breaks do not count when outputs are compared.

A comment on the line before a block, such as `<!-- test: file=train.py ranks=2 -->`, says more:

    chip=NAME    It runs on that chip, and so do the Python blocks after it.
    edit=NAME    It is a diff, and is applied to that file.
    file=NAME    It is saved under that name, and runs. pytest runs a `test_*.py`.
    output       It is text that the page's Python blocks must print.
    raises=NAME  It must end in that exception.
    ranks=COUNT  It is a program of its own, and runs on that many ranks.
    save=NAME    It is saved under that name, for a later command to run.
    status=CODE  Its command must exit with that code, and not with 0.
"""

import contextlib
import dataclasses
import doctest
import os
import re
import subprocess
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
    edit: str = ""
    file: str = ""
    output: str | None = None
    raises: str = ""
    ranks: str = ""
    save: str = ""
    status: str = "0"

    @property
    def runs(self):
        return self.language in ("console", "diff", "py", "pycon", "python")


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


def apply_diff(block):
    lines, file = block.text.splitlines(keepends=True), Path(block.edit)
    before, after = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert file.read_text().count(before) == 1, f"{file} must have this once:\n{before}"
    file.write_text(file.read_text().replace(before, after))


def run_command(block):
    command, _, shown = block.text.removeprefix("$ ").partition("\n")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        command,
        shell=True,
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    matches = doctest.OutputChecker().check_output(shown, result.stdout, flags)
    assert matches, f"{command} printed:\n{result.stdout}"
    assert result.returncode == int(block.status), f"{command} exited with {result.returncode}"


def run_python(block, namespace):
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
        if block.save:
            Path(block.save).write_text(block.text)
        elif block.language == "diff":
            apply_diff(block)
        elif block.language == "console":
            run_command(block)
        else:
            run_python(block, vars(main))
