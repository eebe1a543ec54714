import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[3] / "tools" / "opinfo_sweep.py"


def test_a_sample_of_the_sweep():
    # In its own process, because importing PyTorch's test suite changes global settings.
    command = [sys.executable, SWEEP, "--part", "0/7", "--max-samples", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
