"""The file that an option such as `--report` names."""

import contextlib
import os
import stat
from collections.abc import Iterator

from foothill._support import files, settings, terminal
from foothill._support.machine import UsageError


class ReportFile:
    """Refuses a bad path at once, so that it does not cost a whole run."""

    def __init__(self, option: str, path: str, script: str | None = None) -> None:
        self._option = option
        self._given = path = settings.file_name(path)
        self._path = os.path.realpath(path)
        if not os.path.basename(path):
            raise self._refusal("it must name a file")
        with self._explaining_errors():
            with contextlib.suppress(FileNotFoundError):
                self._check_replaceable(os.stat(path), script)
            files.check_writable(path)

    def check_apart_from(self, other: "ReportFile") -> None:
        if self._path == other._path:
            raise self._refusal(f"{other._option} names it too")

    def remove_stale(self) -> None:
        """If we are killed, the report of an earlier run must not stand for this one."""
        with self._explaining_errors(), contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def write(self, text: str) -> bool:
        """If it cannot, it says why and returns False."""
        try:
            with self._explaining_errors():
                files.write_whole(self._path, text)
        except UsageError as error:
            terminal.print_loss(str(error))
            return False
        return True

    def _check_replaceable(self, existing: os.stat_result, script: str | None) -> None:
        if not stat.S_ISREG(existing.st_mode):
            raise self._refusal("it is not a regular file")
        if not os.access(self._path, os.W_OK):
            raise self._refusal("it is read-only")
        for role, other in (("script", script), ("input", 0), ("output", 1), ("error output", 2)):
            with contextlib.suppress(OSError):  # A stream may be closed.
                if other is not None and os.path.samestat(existing, os.stat(other)):
                    raise self._refusal(f"it is the program's {role}")

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal(error.strerror or str(error)) from None

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._option} cannot write '{self._given}': {reason}")
