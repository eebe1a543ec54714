"""The folder against which annotations and SARIF name files."""

import os
from pathlib import Path


class Workspace:
    """GitHub's checkout, or else `here`, which is where the program started."""

    def __init__(self, here: Path) -> None:
        self._here = here
        self.root = Path(os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or here))

    def find(self, filename: str) -> Path | None:
        """Relative if the file is inside, and absolute if not. None for such as `<string>`."""
        if not os.path.isfile(self._here / filename):
            return None
        path = (self._here / filename).resolve()
        return path.relative_to(self.root) if path.is_relative_to(self.root) else path
