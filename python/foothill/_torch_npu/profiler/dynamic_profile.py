"""Profiles a running program whenever its configuration file is edited."""

import atexit
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch.distributed as dist

from foothill._support import files, terminal
from foothill._torch_npu.profiler.config import AiCMetrics, _ExperimentalConfig
from foothill._torch_npu.profiler.output import tensorboard_trace_handler
from foothill._torch_npu.profiler.profiler import Schedule, profile

_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_DEFAULTS: dict[str, Any] = {
    "activities": ["CPU", "NPU"],
    "prof_dir": "./",
    "start_step": 0,
    "warmup": 0,
    "active": 1,
    **dict.fromkeys(_SWITCHES, False),
    "is_rank": False,
    "rank_list": [],
    "metadata": {},
    "experimental_config": {},
}
_AT_ONCE = -1


def _read(path: Path) -> dict[str, Any]:
    settings = _DEFAULTS | json.loads(path.read_bytes())
    for name, default in _DEFAULTS.items():
        if not isinstance(settings[name], type(default)):
            raise TypeError(f"{name} must be like {default!r}, but got {settings[name]!r}")
    return settings


def _profile_for(settings: dict[str, Any]) -> profile:
    Path(settings["prof_dir"]).mkdir(parents=True, exist_ok=True)
    config = _ExperimentalConfig(**settings["experimental_config"])
    config.aic_metrics = AiCMetrics.__members__.get(config.aic_metrics, config.aic_metrics)
    made = profile(
        schedule=Schedule(0, settings["active"], settings["warmup"], repeat=1),
        on_trace_ready=tensorboard_trace_handler(settings["prof_dir"]),
        experimental_config=config,
        **{name: settings[name] for name in _SWITCHES},
    )
    made.metadata.update(settings["metadata"])
    return made


class _Watcher:
    """Nothing that is wrong with the file ends the program: it is reported as a warning."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.modified = 0
        self.step_number = 0
        self.pending: dict[str, Any] | None = None
        self.running: profile | None = None
        self.steps_left = 0

    def step(self) -> None:
        self.step_number += 1
        self._notice_edits()
        if self.running:
            self.running.step()
            self.steps_left -= 1
            if self.steps_left <= 0:
                self.stop()
        elif self.pending and self.pending["start_step"] <= self.step_number:
            settings, self.pending = self.pending, None
            if settings["start_step"] in (_AT_ONCE, self.step_number):
                self.start(settings)
            else:
                _warn(f"start_step {settings['start_step']} is before step {self.step_number}")

    def _notice_edits(self) -> None:
        if self.path is None:
            return
        try:
            modified = self.path.stat().st_mtime_ns
        except OSError:  # An editor may be replacing it.
            return
        if modified != self.modified:
            self.modified = modified
            self.pending = self.load(self.path)

    def load(self, path: Path) -> dict[str, Any] | None:
        try:
            return _read(path)
        except (OSError, TypeError, ValueError) as error:
            _warn(f"cannot use {path}: {error}")
            return None

    def start(self, settings: dict[str, Any]) -> None:
        rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
        if settings["is_rank"] and rank not in settings["rank_list"]:
            return
        try:
            self.running = _profile_for(settings)
        except (OSError, TypeError, ValueError) as error:
            _warn(f"cannot use the settings: {error}")
            return
        self.steps_left = settings["warmup"] + settings["active"]
        self.running.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if self.running:
            self.running.stop()
            self.running = None


def _warn(message: str) -> None:
    warnings.warn(f"dynamic_profile: {message}", stacklevel=2)


_watcher = _Watcher()


def init(path: str) -> None:
    """Watches `profiler_config.json` in the folder `path`, and creates it if it is missing."""
    file = Path(path, "profiler_config.json").absolute()
    _watcher.path, _watcher.modified = file, 0
    try:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            files.write_whole(file, json.dumps(_DEFAULTS, indent=2))
            _watcher.modified = file.stat().st_mtime_ns
    except OSError as error:
        terminal.print_loss(f"dynamic_profile: cannot create the configuration: {error}")


def step() -> None:
    """Marks the end of a training step."""
    _watcher.step()


def start(config_path: str | None = None) -> None:
    """Starts a profile now, with the settings in `config_path` or else in the watched file."""
    path = Path(config_path) if config_path else _watcher.path
    if path is None:
        raise RuntimeError("dynamic_profile.start: call init first, or give a config_path")
    if _watcher.running:
        _warn("a profile is running already")
    elif settings := _watcher.load(path):
        _watcher.start(settings)


def set_state(state_step: dict[str, int]) -> None:
    """Sets the step count from `cur_step`, for a program that resumes from a checkpoint."""
    _watcher.step_number = state_step.get("cur_step", 0)
