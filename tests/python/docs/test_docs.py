"""The code of the README and docs/ runs. doc_blocks.py lists the markers for blocks."""

import multiprocessing
import re
import shutil
import socket

import pytest
from doc_blocks import blocks_of, run_program
from doc_pages import MANUAL, README, ROOT, on_one_line
from releases import require_triton

# Programs are forked from one interpreter, which has done the slow imports and used no device.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


def torchrun_variables(ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def run_side_by_side(blocks, log, environments):
    processes = [
        FORKS.Process(target=run_program, args=(blocks, log, variables))
        for variables in environments
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
            assert process.exitcode == 0, log.read_text()
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()


def run_page(page, folder):
    """Returns what the page's code printed."""
    blocks, log = blocks_of(page), folder / "printed.log"
    shutil.copytree(ROOT / "examples", folder / "examples")
    code = [block for block in blocks if block.runs]
    run_side_by_side([block for block in code if not block.ranks], log, [{}])
    for block in code:
        if block.ranks:
            run_side_by_side([block], log, torchrun_variables(int(block.ranks)))
    printed = log.read_text()
    for block in blocks:
        if block.output is not None:
            assert on_one_line(block.text) in on_one_line(printed)
    return printed


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if any(block.runs for block in blocks_of(page))],
    ids=lambda page: page.name,
)
def test_code_runs(page, tmp_path):
    if page.name == "triton.md":
        require_triton()
    printed = run_page(page, tmp_path)
    if page == README:
        for promise in re.findall(r"^print\(.*\)  # (.*)", page.read_text(), re.MULTILINE):
            assert promise in printed


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 0\n```\n- Then:\n  ```python\n  1 / x\n  ```", "line 6.*ZeroDivision"),
        ("<!-- test: raises=KeyError -->\n```python\n[][0]\n```", "index out of range"),
        ("<!-- test: file=test_it.py -->\n```python\ndef test_it(): 1 / 0\n```", "1 failed"),
        ("```pycon\n>>> print(12)\n```\n<!-- test: output -->\n```\n13\n```", "'13' in '12'"),
        ("```console\n$ echo 1 2 3\n1 ... 4\n```", "echo 1 2 3 printed"),
        ("```console\n$ false\n```", "exited with 1"),
        ("<!-- test: save=a -->\n```py\nx\n```\n<!-- test: edit=a -->\n```diff\n-y\n```", "once"),
    ],
    ids=["error", "raises", "pytest", "output", "command", "status", "diff"],
)
def test_a_wrong_page_is_noticed(text, complaint, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError, match=re.compile(complaint, re.DOTALL)):
        run_page(page, tmp_path)


def test_cpp_and_cmake_blocks_are_parts_of_the_example():
    example = " ".join(path.read_text() for path in ROOT.glob("examples/cpp/*.*"))
    blocks = [b for b in blocks_of(ROOT / "docs/cpp.md") if b.language in ("cpp", "cmake")]
    assert blocks
    for block in blocks:
        assert on_one_line(block.text) in on_one_line(example)
