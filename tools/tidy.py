"""Runs clang-tidy over a finished build: `tidy.py BUILD_FOLDER [SOURCE ...]`.

Parsing PyTorch's headers is most of the cost. So sources that are compiled as one unit are checked
as one. A unit is checked once, however many ISA tiers compile it, and not again until the build has
recompiled it.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"
# Clang cannot read GCC's precompiled headers, and clang-tidy comes without omp.h.
DROPPED_FLAGS = {"-c", "-fopenmp", "-Werror", "-Winvalid-pch"}


@dataclass
class Unit:
    source: Path
    output: Path
    flags: list[str]

    @property
    def stamp(self) -> Path:
        return self.output.with_suffix(".tidy")

    @property
    def parts(self) -> list[Path]:
        """The files that CMake has joined into this one, or else itself."""
        if self.source.parent.name != "Unity":
            return [self.source]
        joined = re.findall(r'#include "(.+)"', self.source.read_text())
        return [Path(path).resolve() for path in joined]

    def has_passed(self) -> bool:
        inputs = (*self.parts, self.output, CONFIG)
        return self.stamp.exists() and all(
            path.exists() and path.stat().st_mtime < self.stamp.stat().st_mtime for path in inputs
        )


def parse(entry: dict[str, str]) -> Unit:
    words = shlex.split(entry["command"])[1:]
    output = words[words.index("-o") + 1]
    flags: list[str] = []
    for word in words:
        if word == output or word.endswith("cmake_pch.hxx"):
            flags.pop()  # The -o or -include before it.
        elif word not in DROPPED_FLAGS and word != entry["file"]:
            flags.append(word)
    return Unit(Path(entry["file"]).resolve(), Path(entry["directory"], output), flags)


def own_units(build: Path) -> list[Unit]:
    """One unit for each of our sources: the one with the most flags, which is the widest tier."""
    entries = json.loads((build / "compile_commands.json").read_text())
    units = sorted(map(parse, entries), key=lambda unit: len(unit.flags))
    by_source = {unit.source: unit for unit in units}
    return [
        unit
        for _, unit in sorted(by_source.items())
        if unit.parts[0].is_relative_to(ROOT) and not unit.parts[0].is_relative_to(build)
    ]


def check(unit: Unit) -> bool:
    command = [Path(sys.executable).with_name("clang-tidy"), "--quiet", f"--config-file={CONFIG}"]
    command += [unit.source, "--"]
    result = subprocess.run(
        [*map(str, command), *unit.flags, "-Wno-unknown-warning-option", "-Qunused-arguments"],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
    elif unit.output.exists():
        unit.stamp.touch()
    return result.returncode == 0


def main(build: str, *sources: str) -> int:
    wanted = [Path(source).resolve() for source in sources] or [ROOT]
    units = [
        unit
        for unit in own_units(Path(build).resolve())
        if any(part.is_relative_to(path) for part in unit.parts for path in wanted)
    ]
    if not units:
        sys.exit(f"{build} compiles nothing in {', '.join(map(str, wanted))}")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, [u for u in units if not u.has_passed()])).count(False)
    print(f"clang-tidy: {len(units) - failures} of {len(units)} units are clean")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
