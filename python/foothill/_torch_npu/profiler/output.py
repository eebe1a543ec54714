"""Writes a profile into upstream's folders."""

import csv
import datetime
import errno
import gzip
import json
import os
import re
import shutil
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from foothill._pickles.upstream_paths import defined_in
from foothill._support import files
from foothill._torch import release

_RESULTS = "ASCEND_PROFILER_OUTPUT"
_TRACE = "trace_view.json"
_END = re.compile(rb'"traceName": *".*"(?P<rest>(,\s*"\w+": *[\w"]+)*\s*}\s*)\Z')
_END_BYTES = 8192


@defined_in("torch_npu.profiler.profiler")
def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str] | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[Any], None]:
    """The last two arguments postpone upstream's slow parsing. Here the files are final at once."""
    if dir_name is None and (work_path := os.environ.get("ASCEND_WORK_PATH")):
        dir_name = Path(work_path, "profiling_data")
    root = Path(dir_name or ".").absolute()

    def write(profile: Any) -> None:
        folder = _new_folder(root, worker_name or socket.gethostname())
        try:
            (folder / _RESULTS).mkdir()
            metadata = json.dumps(getattr(profile, "metadata", {}), indent=2)
            files.write_whole(folder / "profiler_metadata.json", metadata)
            _write_operators(folder / _RESULTS / "operator_details.csv", profile.events())
            # Last, so that a folder with a trace has everything.
            write_trace(profile, folder / _RESULTS / _TRACE)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    return write


def write_trace(profile: torch.profiler.profile, path: Path) -> None:
    """Writes the whole trace, or raises. PyTorch's writer stops at a failure, and only logs it."""
    with files.replacing(path) as draft:
        torch.profiler.profile.export_chrome_trace(profile, str(draft))
        _end_trace(draft, str(path))
        if path.suffix == ".gz":
            plain = draft.rename(draft.with_name("plain"))
            with plain.open("rb") as source, gzip.open(draft, "wb") as packed:
                shutil.copyfileobj(source, packed)


def _end_trace(draft: Path, name: str) -> None:
    """A whole trace ends with its file's name, so far the draft's, and perhaps a few settings."""
    if draft.exists():
        with draft.open("r+b") as file:
            start = file.seek(max(0, draft.stat().st_size - _END_BYTES))
            if end := _END.search(file.read()):
                file.seek(start + end.start())
                file.write(f'"traceName": {json.dumps(name)}'.encode() + end["rest"])
                file.truncate()
                return
    raise OSError(errno.EIO, "PyTorch did not finish the trace; the disk may be full")


@defined_in("torch_npu.profiler.profiler")
def analyse(profiler_path: str, max_process_number: int = 1, export_type: object = None) -> None:
    """Checks that the folder holds a profile, which needs no further parsing."""
    if not any(Path(profiler_path).glob(f"**/{_RESULTS}/{_TRACE}")):
        raise FileNotFoundError(f"analyse: there is no profile in {profiler_path!r}")
    if "db" in str(export_type).lower():
        raise NotImplementedError("analyse: export_type=Db is not implemented")


def _new_folder(root: Path, worker: str) -> Path:
    while True:  # Two cycles can end in one millisecond.
        time = datetime.datetime.now().strftime("%Y%m%d%H%M%S%f")[:-3]
        folder = root / f"{worker}_{os.getpid()}_{time}_ascend_pt"
        if not folder.exists():
            folder.mkdir(parents=True)
            return folder


def _write_operators(path: Path, events: Iterable[Any]) -> None:
    with files.replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(
            [
                "Name",
                "Input Shapes",
                "Call Stack",
                "Host Self Duration(us)",
                "Host Total Duration(us)",
            ]
        )
        for event in events:
            if not release.is_python_call(event) and event.name != "[memory]":
                shapes = ";".join(",".join(map(str, shape)) for shape in event.input_shapes or ())
                times = (round(event.self_cpu_time_total, 3), round(event.cpu_time_total, 3))
                table.writerow([event.name, shapes, ";\n".join(event.stack or ()), *times])
