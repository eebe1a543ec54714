import json
import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[3] / "tools" / "upstream_sweep.py"

MIXED = """
import os, unittest
class Mixed(unittest.TestCase):
    def test_a_crash(self): os._exit(3)
    def test_failure(self): self.assertEqual(1, 2)
    def test_pass(self): pass
    @unittest.skip("upstream's own")
    def test_skip(self): pass
"""
BROKEN = """
import no_such_module
class Broken:
    def test_one(self): pass
    def test_two(self): pass
"""


def test_crashes_and_failed_imports_count_as_failures(tmp_path):
    folder = tmp_path / "test" / "test_base_ops"
    folder.mkdir(parents=True)
    (folder / "test_mixed.py").write_text(MIXED)
    (folder / "test_broken.py").write_text(BROKEN)
    command = [sys.executable, SWEEP, tmp_path, "test_base_ops", "--out", tmp_path / "out"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "1 of 5 pass (20.0%), and 1 skip themselves, in 2 files" in report
    outcomes = json.loads((tmp_path / "out" / "test_mixed.json").read_text())
    assert outcomes["Mixed.test_a_crash"]["cause"] == "crashed with status 3"
