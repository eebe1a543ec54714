"""The default number of threads. tests/cpp/cgroup_test.cpp tests how the quota is read."""

import os

import pytest
import torch

from foothill import _C
from foothill._torch import threads

VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES")
# Gives the process a quota of one CPU as soon as the extension has loaded.
IN_A_CONTAINER = """
    import concurrent.futures, importlib.machinery

    load = importlib.machinery.ExtensionFileLoader.exec_module

    def load_with_quota(loader, module):
        load(loader, module)
        if module.__name__ == "foothill._C":
            module.cpu_quota = lambda: 1

    importlib.machinery.ExtensionFileLoader.exec_module = load_with_quota
    import torch
    {}
    other = concurrent.futures.ThreadPoolExecutor().submit(torch.get_num_threads)
    print(torch.get_num_threads(), other.result())
"""


@pytest.fixture(autouse=True)
def _nothing_set(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize(
    ("quota", "mask", "variables", "expected"),
    [
        (None, 16, {}, []),
        (3, 16, {}, [3]),
        (3, 2, {}, [2]),
        (12, 16, {}, []),
        (3, 16, {"OMP_NUM_THREADS": "8"}, []),
        (3, 16, {"MKL_NUM_THREADS": "8"}, []),
        (3, 16, {"OMP_NUM_THREADS": " "}, [3]),
        (3, 1, {"OMP_PROC_BIND": "close"}, [3]),
        (3, 1, {"OMP_PROC_BIND": "FALSE"}, [1]),
    ],
)
def test_a_default_of_eight_is_only_lowered(monkeypatch, quota, mask, variables, expected):
    calls = []
    monkeypatch.setattr(torch.__spec__, "_initializing", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setattr(_C, "cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(mask))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    threads.fit_to_quota()
    assert calls == expected


def test_importing_torch_fits_every_thread_to_the_quota(run_python):
    assert run_python(IN_A_CONTAINER.format("")).stdout == "1 1\n"


@pytest.mark.parametrize("autoload", [0, 1])
def test_the_programs_own_number_holds(run_python, autoload):
    code = IN_A_CONTAINER.format("torch.set_num_threads(2); import torch_npu")
    assert run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload).stdout == "2 2\n"


def test_a_dormant_foothill_changes_nothing(run_python):
    code = IN_A_CONTAINER.format("")
    without = run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stdout
    assert run_python(code, FOOTHILL="off").stdout == without
