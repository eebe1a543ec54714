import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[3] / "tools" / "pin_torch.py"


@pytest.mark.parametrize(
    ("installed", "status", "said"),
    [
        ("2.7.0+cpu", 1, "needs PyTorch 2.7.1 to 2.14, but this environment has 2.7.0"),
        ("2.1.0", 1, "has 2.1.0"),
        ("2.15.0", 1, "has 2.15.0"),
        ("3.0.0a0+git1", 1, "has 3.0.0a0"),
        ("2.7.1", 0, "2.7.1\n"),
        ("2.14.1", 0, "2.14.1\n"),
        ("2.10.0", 0, "2.10.0\n"),
        ("2.13.0+cpu", 0, "2.13.0\n"),
        ("2.14.0a0+git1", 0, "2.14.0a0\n"),
    ],
)
def test_the_build_refuses_other_releases_in_one_line(tmp_path, installed, status, said):
    (tmp_path / "torch.egg-info").write_text(f"Name: torch\nVersion: {installed}\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, TOOL], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == status
    (line,) = (result.stdout + result.stderr).splitlines(keepends=True)
    assert said in line
