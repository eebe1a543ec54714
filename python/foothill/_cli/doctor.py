"""`foothill doctor`. It must work where `import torch` fails, so another process tries that."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from foothill import _startup
from foothill._build import TORCH_RELEASE
from foothill._support import settings, terminal, threads
from foothill._support.machine import Machine, UsageError, describe_machine
from foothill._support.terminal import counted, printable, size

_MARK = "foothill doctor found: "
_PROBE = f"""
import sys
sys.path[:] = filter(None, sys.path)  # Without the current folder.
import json, torch
from foothill import _startup
_startup.autoload()
facts = dict(version=str(torch.__version__), folder=torch.__path__[0])
facts.update(threads=torch.get_num_threads(), dormant=_startup.dormant_reason())
if not facts["dormant"]:
    ones = torch.ones(8, 8, device="npu")
    assert (ones @ ones).sum().item() == 512, "a matmul on npu gave a wrong result"
print("\\n{_MARK}" + json.dumps(facts))
"""
_PROBE_SECONDS = 120
_REBUILD = "run `pip install --no-build-isolation .` in Foothill's source folder"
_NEXT_TIER_NEEDS = {"portable": "AVX2", "avx2": "AVX-512", "avx512": "AMX"}


@dataclasses.dataclass(frozen=True)
class _Row:
    """A fact. With a remedy it is a problem, or a warning if Foothill works all the same."""

    title: str
    text: str
    remedy: str = ""
    is_warning: bool = False


def main() -> int:
    paint = terminal.painter(sys.stdout)
    problems = 0
    for row in _rows():
        print(f"{row.title:11}{printable(row.text)}")
        if row.remedy:
            label = paint("warning", "yellow") if row.is_warning else paint("problem", "red")
            print(f"  {label}  To mend it, {printable(row.remedy)}.")
            problems += not row.is_warning
    verdict = paint(counted(problems, "problem"), "red") if problems else paint("Ready", "green")
    print(f"\n{verdict}.")
    return int(problems > 0)


def _rows() -> Iterator[_Row]:
    version = importlib.metadata.version("foothill")
    folder = os.path.dirname(_startup.__file__)
    yield _Row("Foothill", f"{version}, built for PyTorch {TORCH_RELEASE}, at {folder}")
    yield _Row("Python", f"{platform.python_version()} on {platform.machine()}, {sys.executable}")
    facts = _probe()
    causes = [*_pytorch_rows(facts), _torch_npu_row(), *_mode_rows()]
    quota = 0
    try:
        machine = describe_machine()
    except UsageError as error:
        causes.append(_Row("Settings", str(error), "correct the variable, or unset it"))
    else:
        causes += _machine_rows(machine)
        quota = machine.cpu_quota
    yield from causes
    if "threads" in facts:
        yield _threads_row(facts["threads"], quota)
    yield _device_row(facts, any(row.remedy and not row.is_warning for row in causes))


def _probe() -> dict[str, Any]:
    """What a program finds after `import torch`, or else the error."""
    command = [sys.executable, "-c", _PROBE]
    try:
        result = subprocess.run(
            command, capture_output=True, errors="backslashreplace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_PROBE_SECONDS} s"}
    if result.returncode == 0 and _MARK in result.stdout:
        return json.loads(result.stdout.rpartition(_MARK)[2].partition("\n")[0])
    # PyTorch wraps what a plug-in raises, so the first error of the chain says the most.
    first = result.stderr.partition("\nThe above exception was the direct cause")[0]
    lines = first.strip().splitlines()
    if result.returncode < 0 or not lines:
        return {"error": f"Python ended with status {result.returncode}"}
    return {"error": lines[-1]}


def _packages_named(name: str) -> list[str]:
    """The folders on the path that hold such a package, the one that an import finds first."""
    folders = dict.fromkeys(os.path.realpath(entry) for entry in sys.path)
    return [f for f in folders if os.path.isfile(os.path.join(f, name, "__init__.py"))]


def _version_in(folder: str, name: str) -> str:
    found = importlib.metadata.distributions(name=name, path=[folder])
    return next((distribution.version for distribution in found), "of unknown version")


def _pytorch_rows(facts: dict[str, Any]) -> Iterator[_Row]:
    copies = [(f"{f}/torch", _version_in(f, "torch")) for f in _packages_named("torch")]
    if "version" in facts:
        folder, version = os.path.realpath(facts["folder"]), facts["version"]
    elif copies:
        folder, version = copies[0]
    else:
        yield _Row("PyTorch", "is not installed", f"run `pip install torch=={TORCH_RELEASE}`")
        return
    if _startup.release_mismatch(version):
        remedy = f"install torch=={TORCH_RELEASE}, or {_REBUILD}"
        yield _Row("PyTorch", f"{version}, at {folder}, is not the release of this build", remedy)
    else:
        yield _Row("PyTorch", f"{version}, at {folder}")
    for other, other_version in copies:
        if os.path.realpath(other) != os.path.realpath(folder):
            text = f"{other_version}, at {other}, is hidden by the first"
            yield _Row("PyTorch", text, "uninstall the one that you do not want", is_warning=True)


def _torch_npu_row() -> _Row:
    folders = _packages_named("torch_npu")
    real = next((folder for folder in folders if folder not in _startup.COMPAT_FOLDERS), None)
    if not folders:
        return _Row("torch_npu", "is not on the path", "install Foothill again")
    if real:
        text = f"another, {_version_in(real, 'torch_npu')}, is at {real}/torch_npu"
        if real != folders[0]:
            return _Row("torch_npu", f"Foothill's; {text}, and is hidden")
        remedy = "start programs with `foothill run`, or remove that package"
        return _Row("torch_npu", f"{text}, and comes before Foothill's", remedy)
    if not any(importlib.metadata.distributions(name="torch_npu")):
        text = "Foothill's, but pip has removed its metadata, which libraries look for"
        return _Row("torch_npu", text, "install Foothill again")
    return _Row("torch_npu", "Foothill's")


def _mode_rows() -> Iterator[_Row]:
    try:
        if _startup.read_mode() == "off":
            yield _Row(
                "Settings", "FOOTHILL=off", "unset it, or start programs with `foothill run`"
            )
    except RuntimeError as error:
        yield _Row("Settings", str(error), "correct the variable, or unset it")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        text = "TORCH_DEVICE_BACKEND_AUTOLOAD keeps `import torch` from registering the device"
        yield _Row("Settings", text, "unset it, or import torch_npu", is_warning=True)


def _machine_rows(machine: Machine) -> Iterator[_Row]:
    memory = size(machine.capacity)
    if machine.capacity != machine.chip_memory:
        source = (
            "FOOTHILL_MEMORY"
            if settings.read("FOOTHILL_MEMORY")
            else "a share of the host's memory"
        )
        memory += f" ({source}; the chip has {size(machine.chip_memory)})"
    yield _Row("Chip", f"{machine.chip}, {counted(machine.devices, 'device')} of {memory}")
    yield _Row("Checks", machine.checks)
    yield _tier_row(machine)


def _tier_row(machine: Machine) -> _Row:
    if machine.tier != machine.best_tier:
        text = f"{machine.tier}, because FOOTHILL_ISA says so; {machine.best_tier} is faster"
        return _Row("ISA tier", text, "unset FOOTHILL_ISA", is_warning=True)
    if machine.cpu_has_amx and machine.tier != "amx":
        text = f"{machine.tier}, because Linux refused the use of this CPU's AMX"
        remedy = "use Linux 5.16 or later, outside any sandbox that filters arch_prctl"
        return _Row("ISA tier", text, remedy, is_warning=True)
    if lacking := _NEXT_TIER_NEEDS.get(machine.tier):
        return _Row("ISA tier", f"{machine.tier}, the fastest here: this CPU offers no {lacking}")
    return _Row("ISA tier", f"{machine.tier}, the fastest for this architecture")


def _threads_row(count: int, quota: int) -> _Row:
    cpus = len(os.sched_getaffinity(0))
    most = min(cpus, quota or cpus)
    if variable := threads.deciding_variable():
        source = f"from {variable}"
    else:
        source = "from the CPU quota" if count == quota < cpus else "PyTorch's default"
    text = f"{count} ({source}), on {counted(cpus, 'CPU')}"
    if quota:
        text += f" with a quota of {quota}"
    remedy = f"set {variable or 'OMP_NUM_THREADS'}={most}, so that threads do not wait for a CPU"
    return _Row("Threads", text, remedy if count > most else "", is_warning=True)


def _device_row(facts: dict[str, Any], is_explained: bool) -> _Row:
    """Gives no remedy of its own if a row above holds the likely cause."""
    if "error" in facts:
        text, remedy = f"fails: {facts['error']}", f"make `import torch` work, then {_REBUILD}"
    elif facts["dormant"]:
        text, remedy = f"dormant: {facts['dormant']}", "start programs with `foothill run`"
    else:
        return _Row("Device", "npu is registered, and a matmul on it is right")
    return _Row("Device", text, "" if is_explained else remedy)
