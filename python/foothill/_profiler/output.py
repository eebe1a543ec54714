"""Writes a profile into upstream's folders."""

import csv
import datetime
import json
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_RESULTS = "ASCEND_PROFILER_OUTPUT"
_TRACE = "trace_view.json"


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
        (folder / _RESULTS).mkdir()
        profile.export_chrome_trace(str(folder / _RESULTS / _TRACE))
        _write_operators(folder / _RESULTS / "operator_details.csv", profile.events())
        metadata = json.dumps(getattr(profile, "metadata", {}), indent=2)
        (folder / "profiler_metadata.json").write_text(metadata)

    return write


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
    with path.open("w", newline="", encoding="utf-8") as file:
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
            if not event.is_python_function and event.name != "[memory]":
                shapes = ";".join(",".join(map(str, shape)) for shape in event.input_shapes or ())
                times = (round(event.self_cpu_time_total, 3), round(event.cpu_time_total, 3))
                table.writerow([event.name, shapes, ";\n".join(event.stack or ()), *times])
