import dataclasses
import os

import pytest
import torch

from foothill import _C
from foothill._cli.main import main
from foothill._support.machine import describe_machine


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command here, as if `import torch` had shown these facts."""

    def run(status, **facts):
        usual = {"version": torch.__version__, "folder": torch.__path__[0], "threads": 1}
        monkeypatch.setattr(
            "foothill._cli.doctor._probe", lambda: usual | {"dormant": None} | facts
        )
        assert main(["doctor"]) == status
        return capsys.readouterr().out

    return run


def test_a_sound_installation(foothill_command):
    variables = {"FOOTHILL_CHIP": "Ascend910B4", "FOOTHILL_MEMORY": "1GiB", "MKL_NUM_THREADS": 1}
    text = foothill_command("doctor", variables=variables).stdout
    for phrase in (
        f"PyTorch    {torch.__version__}, at ",
        "Ascend910B4, 2 devices of 1.0 GiB (FOOTHILL_MEMORY; the chip has 32.0 GiB)",
        f"ISA tier   {_C.current_tier()}, ",
        "Threads    1 (from MKL_NUM_THREADS)",
        "npu is registered",
    ):
        assert phrase in text
    assert text.endswith("\nReady.\n") and "\033" not in text


def test_a_real_torch_npu_that_breaks_import_torch(foothill_command, torch_npu_without_cann):
    variables = {"PYTHONPATH": torch_npu_without_cann}
    text = foothill_command("doctor", variables=variables, status=1).stdout
    assert f"another, 2.9.0, is at {torch_npu_without_cann}/torch_npu, and comes before" in text
    assert "start programs with `foothill run`" in text
    assert "fails: ImportError: libhccl.so" in text
    assert text.endswith("\n1 problem.\n")


def test_another_pytorch_that_comes_first_and_crashes(foothill_command, tmp_path):
    for folder in ("torch", "torch-2.1.0.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "torch/__init__.py").write_text("import os; os.kill(os.getpid(), 9)")
    (tmp_path / "torch-2.1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.1.0\n")
    text = foothill_command("doctor", variables={"PYTHONPATH": tmp_path}, status=1).stdout
    assert f"2.1.0, at {tmp_path}/torch, is not the release of this build" in text
    assert "--no-build-isolation" in text and "is hidden by the first" in text
    assert "fails: Python ended with status -9" in text


@pytest.mark.parametrize(
    ("variable", "value", "status", "phrase"),
    [
        ("FOOTHILL", "off", 1, "unset it, or start programs with `foothill run`"),
        ("FOOTHILL", "\033[2J", 1, r"auto, on, off, but got '\x1b[2J'"),
        ("FOOTHILL_ISA", "sse", 1, "FOOTHILL_ISA must be one of"),
        ("TORCH_DEVICE_BACKEND_AUTOLOAD", "0", 0, "unset it, or import torch_npu"),
    ],
)
def test_settings(doctor, monkeypatch, variable, value, status, phrase):
    monkeypatch.setenv(variable, value)
    assert phrase in doctor(status)


def test_a_dormant_foothill_is_a_problem_and_too_many_threads_a_warning(doctor):
    text = doctor(1, dormant="a CUDA device is usable")
    assert "dormant: a CUDA device is usable\n  problem  To mend it, start programs with" in text
    assert f"NUM_THREADS={len(os.sched_getaffinity(0))}, so that" in doctor(0, threads=10_000)


@pytest.mark.parametrize(
    ("threads", "quota", "phrase"),
    [
        (3, 3, "3 (from the CPU quota), on 8 CPUs with a quota of 3\nDevice"),
        (8, 3, "quota of 3\n  warning  To mend it, set OMP_NUM_THREADS=3,"),
        (8, 12, "8 (PyTorch's default), on 8 CPUs with a quota of 12\nDevice"),
        (8, 0, "8 (PyTorch's default), on 8 CPUs\nDevice"),
    ],
)
def test_threads_are_held_against_the_cpu_quota(doctor, monkeypatch, threads, quota, phrase):
    machine = dataclasses.replace(describe_machine(), cpu_quota=quota)
    monkeypatch.setattr("foothill._cli.doctor.describe_machine", lambda: machine)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8))
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    assert phrase in doctor(0, threads=threads)


@pytest.mark.parametrize(
    ("tier", "best_tier", "cpu_has_amx", "phrase"),
    [
        ("avx2", "amx", True, "avx2, because FOOTHILL_ISA says so; amx is faster"),
        ("avx512", "avx512", True, "Linux refused the use of this CPU's AMX"),
        ("avx2", "avx2", False, "this CPU offers no AVX-512"),
        ("neon", "neon", False, "the fastest for this architecture"),
    ],
)
def test_why_this_tier(doctor, monkeypatch, tier, best_tier, cpu_has_amx, phrase):
    changes = {"tier": tier, "best_tier": best_tier, "cpu_has_amx": cpu_has_amx}
    machine = dataclasses.replace(describe_machine(), **changes)
    monkeypatch.setattr("foothill._cli.doctor.describe_machine", lambda: machine)
    assert phrase in doctor(0)
