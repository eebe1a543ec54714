"""Parts of the OpInfo sweep, which holds the list of known differences."""

import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[4] / "tools" / "opinfo_sweep.py"

# Gives three entries a kernel that is a little wrong, and then runs the sweep.
WITH_WRONG_KERNELS = """
import runpy, sys, torch

library = torch.library.Library("aten", "IMPL")
for name, error in ("cumsum", 5e-5), ("mm", 5e-5), ("bmm", 1e-3):
    def kernel(*args, op=getattr(torch, name), error=error):
        on_cpu = [arg.cpu() if torch.is_tensor(arg) else arg for arg in args]
        return (op(*on_cpu) * (1 + error)).npu()
    library.impl(name, kernel, "PrivateUse1")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def python(*arguments):
    # In its own process, because importing PyTorch's test suite changes global settings.
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


def test_a_sample_of_the_entries_has_only_known_differences():
    result = python(SWEEP, "--part", "0/7", "--max-samples", "2")
    assert result.returncode == 0, result.stdout + result.stderr


def test_only_a_listed_entry_may_differ_and_only_a_little():
    entries = ["cumsum", "mm", "bmm", "sparse.mm.reduce"]
    result = python("-c", WITH_WRONG_KERNELS, SWEEP, *entries, "--dtypes", "float32")
    verdicts = {line.split()[0]: line.split()[2] for line in result.stdout.splitlines()[:-1]}
    assert verdicts == {
        "cumsum": "plain:",
        "mm": "reordered",
        "bmm": "plain:",
        "sparse.mm.reduce": "unsupported",
    }, result.stdout + result.stderr
    assert result.returncode == 1
