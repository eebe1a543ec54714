"""Fork, DataLoader workers, and programs that never use the device."""

import textwrap

import pytest
import torch
from torch.utils.data import DataLoader

IN_CHILD = """
import os, traceback
import pytest, torch

def in_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def train(device):
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout()).to(device)
    optimiser = torch.optim.Adam(model.parameters())
    for x in torch.utils.data.DataLoader(torch.randn(8, 3), 4, pin_memory=True):
        y = torch.utils.checkpoint.checkpoint(model, x.to(device), use_reentrant=False)
        y.square().sum().backward()
        optimiser.step()
    return model[0].weight.tolist()
"""


@pytest.fixture
def run_forking(run_python):
    def run(code, **variables):
        return run_python(IN_CHILD + textwrap.dedent(code), OMP_NUM_THREADS=1, **variables).stdout

    return run


def test_workers_and_pinning():
    data = torch.arange(8.0)
    on_device = data.npu()
    batches = list(DataLoader(data, batch_size=4, num_workers=1, pin_memory=True))
    assert all(batch.is_pinned() and batch[1:].is_pinned() for batch in batches)
    assert not data.is_pinned()
    assert torch.equal(torch.cat([batch.npu(non_blocking=True) for batch in batches]), on_device)


def test_a_child_may_use_the_device_only_if_its_parent_has_not(run_forking):
    run_forking("""
        assert torch.npu.is_available() and torch.npu.device_count() == 2
        train("cpu")
        assert not torch.npu.is_initialized()
        in_child(lambda: train("npu"))
        train("npu")
        x = torch.ones(2, device="npu")

        def refused():
            for use in (x.neg, x.cpu, torch.ones(1).npu, lambda: torch.npu.set_device(0)):
                with pytest.raises(RuntimeError, match="Cannot re-initialize NPU in forked subpro"):
                    use()
            train("cpu")

        in_child(refused)
        """)


def test_a_cpu_program_is_undisturbed(run_forking):
    code = """
        print(train("cpu"), torch.rand(1).item(), len(os.listdir("/proc/self/task")), flush=True)
        in_child(lambda: print(train("cpu"), flush=True))
        """
    assert run_forking(code) == run_forking(code, FOOTHILL="off")


def test_backward_works_on_any_thread_even_if_one_ran_before_the_device_came(run_python):
    code = """
        import concurrent.futures, os, threading, time, torch
        def gradient(device):
            x = torch.ones(1, device=device, requires_grad=True)
            return torch.autograd.grad((x * 3).sum(), x)[0].item()
        gradient("cpu")
        import torch_npu
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(gradient, "npu:1").result() == 3
            thread = pool.submit(threading.get_native_id).result()
        # PyTorch 2.12 aborts if a thread that ran backward, on any device, ends as Python exits.
        while os.path.exists(f"/proc/self/task/{thread}"):
            time.sleep(0.01)
        """
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
