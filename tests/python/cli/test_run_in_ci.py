"""`foothill run` under GitHub Actions, and its `--sarif`."""

import json
import resource

import pytest

TWO_PROCESSES = """
    import os, torch
    child = os.fork()
    os.environ["RANK"] = str(int(child == 0))
    x = torch.ones(2, 2, dtype=torch.float64).npu()
    try:
        x @ x
    finally:
        os.waitpid(child, 0) if child else os._exit(0)
"""
RUN = ("run", "--sarif", "npu.sarif")


@pytest.fixture
def github(tmp_path):
    return {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": tmp_path, "OMP_NUM_THREADS": 1}


def annotations(result):
    return [line for line in (result.stdout + result.stderr).splitlines() if line.startswith("::")]


def read_run(folder):
    return json.loads((folder / "npu.sarif").read_text())["runs"][0]


@pytest.mark.parametrize(
    ("options", "level", "status"), [([], "warning", 0), (["--strict"], "error", 1)]
)
def test_ranks_share_one_annotation_and_one_result(
    foothill_command, tmp_path, github, options, level, status
):
    arguments = (*RUN, *options, "program.py")
    result = foothill_command(*arguments, code=TWO_PROCESSES, variables=github, status=status)
    (annotation,) = annotations(result)
    assert annotation.startswith(f"::{level} file=program.py,line=7,") and not result.stdout
    assert "aten::mm, 2 times, on ranks 0-1" in annotation
    run = read_run(tmp_path)
    assert [(each["level"], each["occurrenceCount"]) for each in run["results"]] == [(level, 2)]
    assert run["invocations"][0]["executionSuccessful"]


def test_pytest_leaves_the_annotations_to_the_command(foothill_command, github):
    code = """
        def test_it():
            import torch
            torch.ones(1, device="npu").double()
    """
    arguments = ("run", "-m", "pytest", "--npu-strict", "program.py")
    result = foothill_command(*arguments, code=code, variables=github, status=1)
    (annotation,) = annotations(result)
    assert annotation.startswith("::error file=program.py,line=4,")


def test_a_program_that_was_killed_does_not_pass_as_clean(foothill_command, tmp_path):
    foothill_command(*RUN, "program.py", code="import os; os.kill(os.getpid(), 9)", status=-9)
    (invocation,) = read_run(tmp_path)["invocations"]
    assert (invocation["executionSuccessful"], invocation["exitSignalNumber"]) == (False, 9)
    assert "died of SIGKILL" in invocation["toolExecutionNotifications"][0]["message"]["text"]


def test_lost_hazards_are_an_error(foothill_command, tmp_path, github):
    code = "import os; os.rmdir(os.environ['_FOOTHILL_JOURNAL'])"
    result = foothill_command(*RUN, "program.py", code=code, variables=github, status=2)
    (annotation,) = annotations(result)
    assert annotation.startswith("::error title=Foothill%3A incomplete ")
    assert [each["ruleId"] for each in read_run(tmp_path)["results"]] == ["incomplete"]


def test_a_killed_command_leaves_no_earlier_file(foothill_command, tmp_path):
    (tmp_path / "npu.sarif").write_text("stale")
    code = "import os; os.kill(os.getppid(), 9)"
    foothill_command(*RUN, "program.py", code=code, variables={"TMPDIR": tmp_path}, status=-9)
    assert not (tmp_path / "npu.sarif").exists()


def test_no_room_for_the_file_fails_the_run(foothill_command, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    arguments = (*RUN, "--report", "npu.json", "program.py")
    result = foothill_command(*arguments, code="", preexec_fn=limit, status=2)
    assert "--sarif cannot write 'npu.sarif'" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"npu.json", "program.py"}
