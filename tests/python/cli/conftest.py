import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


@pytest.fixture
def start_foothill(tmp_path):
    """Starts the `foothill` command in `tmp_path`, where `code` is saved as program.py."""
    started = []

    def start(*arguments, code=None, variables=None, **options):
        if code is not None:
            (tmp_path / "program.py").write_text(textwrap.dedent(code))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [Path(sys.executable).with_name("foothill"), *arguments],
            env=os.environ | {name: str(value) for name, value in (variables or {}).items()},
            text=True,
            **{"cwd": tmp_path} | pipes | options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def foothill_command(start_foothill):
    """Runs the command to its end, and checks its status."""

    def run(*arguments, status=0, input="", **options):
        process = start_foothill(*arguments, **options)
        out, err = process.communicate(input, timeout=300)
        assert process.returncode == status, f"{out}{err}"
        return subprocess.CompletedProcess(process.args, status, out, err)

    return run


@pytest.fixture
def torch_npu_without_cann(tmp_path):
    """A folder with a package that has the real one's entry points, and fails as that does."""
    folder = tmp_path / "site"
    files = {
        "torch_npu/__init__.py": "raise ImportError('libhccl.so: cannot open shared object file')",
        "torch_npu-2.9.0.dist-info/METADATA": "Name: torch_npu\nVersion: 2.9.0\n",
        "torch_npu-2.9.0.dist-info/entry_points.txt": (
            "[torch.backends]\ntorch_npu = torch_npu:_autoload\n"
            "[torch_dynamo_backends]\nnpu = torch_npu.dynamo:_npu_backend_entrypoint\n"
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
