"""Writes a file whole or not at all. Nothing here imports torch."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives the path of a draft, which replaces `path` in one step if the block ends well.

    The draft has a folder to itself, where a writer may leave other files.
    """
    with _naming(path), _drafting(path) as draft:
        yield draft
        if os.path.exists(path) and not os.path.isfile(path):  # Such as a pipe or /dev/stdout.
            with open(draft, "rb") as source, open(path, "wb") as stream:
                shutil.copyfileobj(source, stream)
            return
        with open(draft, "rb") as file:
            os.fsync(file.fileno())  # Some file systems find only now that they are full.
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        os.replace(draft, os.path.realpath(path))


def write_whole(path: PathLike, data: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)


def check_writable(path: PathLike) -> None:
    """Raises now what `replacing` would, so that a bad path does not cost a whole run."""
    with _naming(path), _drafting(path):
        pass


@contextlib.contextmanager
def _drafting(path: PathLike) -> Iterator[Path]:
    folder: str | None = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if os.path.exists(path):
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        folder = folder if os.path.isfile(path) else None
    # Without a suffix, what a kill leaves behind is not taken for a result.
    with tempfile.TemporaryDirectory("", ".foothill-", folder, ignore_cleanup_errors=True) as own:
        yield Path(own, "draft")


@contextlib.contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    """Makes an error name the user's file, and not the draft."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from None
