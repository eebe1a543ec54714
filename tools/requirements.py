"""Prints a dependency group of pyproject.toml, which pip reads itself only from 25.1 on."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
groups = project["dependency-groups"]
groups["build"] += project["build-system"]["requires"]
print(*groups[sys.argv[1]], sep="\n")
