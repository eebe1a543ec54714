import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import yaml

ROOT = Path(__file__).parents[3]
PIN_TORCH = runpy.run_path(ROOT / "tools" / "pin_torch.py")


def run(*words, **keywords):
    return subprocess.run(words, capture_output=True, text=True, check=False, **keywords)


def test_only_a_portable_wheel_has_the_release_in_its_version(monkeypatch):
    def version():
        settings = {"version": "1.2.3", "other-dependencies": []}
        return PIN_TORCH["dynamic_metadata"](settings, {})["version"]

    assert version() == "1.2.3"
    monkeypatch.setenv(PIN_TORCH["NAME_TORCH_IN_VERSION"], "1")
    assert version() == f"1.2.3+torch{torch.__version__.partition('+')[0]}"


def test_a_wheel_for_another_release_is_refused_before_any_download():
    result = run(sys.executable, ROOT / "tools" / "build_wheel.py", "--torch", "2.6.0")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.endswith("but --torch is 2.6.0")


def test_the_release_workflow_spans_the_supported_releases():
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "release.yml").read_text())
    releases = workflow["jobs"]["wheel"]["strategy"]["matrix"]["torch"]
    oldest, newest = PIN_TORCH["SUPPORTED"]
    assert releases[0] == oldest
    minors = range(int(oldest.split(".")[1]), int(newest.split(".")[1]) + 1)
    assert {int(release.split(".")[1]) for release in releases} == set(minors)


def test_the_cache_key_follows_the_sources_and_not_their_place(tmp_path):
    def key(folder):
        return run(sys.executable, folder / "tools" / "wheel_key.py").stdout

    first, second = tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        shutil.copytree(ROOT / "tools", folder / "tools")
        (folder / "src").mkdir()
        (folder / "src" / "kernel.cpp").write_text("1")
    (second / "README.md").write_text("Not part of a wheel.")
    assert key(first).startswith("foothill-torch2.")
    assert key(first) == key(second)
    (second / "src" / "kernel.cpp").write_text("2")
    assert key(first) != key(second)


def test_the_action_runs_strictly_and_expands_nothing(tmp_path):
    step = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"][-1]
    (tmp_path / "my job.py").write_text(
        "import json, os, sys\n"
        "print(json.dumps([os.environ['FOOTHILL_CHECKS'], *sys.argv[1:]]))\n"
        "sys.exit(3)"
    )
    inputs = {
        "${{ inputs.python }}": sys.executable,
        "${{ inputs.run }}": "'my job.py' $HOME \"$(echo a); b\"\n* `c`\n",
        "${{ inputs.working-directory }}": str(tmp_path),
    }
    variables = {name: inputs[value] for name, value in step["env"].items()}
    result = run("bash", "-ec", step["run"], env=os.environ | variables)
    assert json.loads(result.stdout) == ["strict", "$HOME", "$(echo a); b", "*", "`c`"]
    assert result.returncode == 3
