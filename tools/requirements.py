"""Prints a dependency group of pyproject.toml, which pip reads itself only from 25.1 on."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
groups = project["dependency-groups"]
groups["build"] += project["build-system"]["requires"]
print(*groups[sys.argv[1]], sep="\n")
