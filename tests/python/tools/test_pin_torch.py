import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[3] / "tools" / "pin_torch.py"


@pytest.mark.parametrize(
    ("installed", "status", "said"),
    [
        ("2.9.1+cpu", 1, "needs PyTorch 2.13 or later, but this environment has 2.9.1"),
        ("2.13.0+cpu", 0, "2.13.0\n"),
        ("3.0.0a0+git1", 0, "3.0.0a0\n"),
    ],
)
def test_the_build_names_the_least_release_at_once(tmp_path, installed, status, said):
    (tmp_path / "torch.egg-info").write_text(f"Name: torch\nVersion: {installed}\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, TOOL], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == status
    assert said in result.stdout + result.stderr
