import json
import os
import signal
import subprocess
import sys
import textwrap

import hccl_checks
import pytest

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    result = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", hccl_checks.__file__],
        cwd=folder,
        env=os.environ | LOOPBACK | {"FOOTHILL_CHECKS": "strict"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", hccl_checks.CHECKS)
def test_on_two_ranks(reports, name):
    failures = [
        f"rank {rank}: {report[name]}" for rank, report in enumerate(reports) if report[name]
    ]
    assert not failures, "\n".join(failures)


def test_a_dead_rank_gives_the_others_an_error(tmp_path):
    # Not under torchrun, which would end the survivors itself. The group's timeout is 30 minutes.
    code = textwrap.dedent("""
        import os, signal, sys, torch, torch.distributed as dist
        rank = int(sys.argv[1])
        dist.init_process_group("hccl", f"file://{os.getcwd()}/store", world_size=2, rank=rank)
        tensor = torch.ones(4).npu()
        receiving = dist.irecv(tensor.clone(), 1) if rank == 0 else None
        dist.all_reduce(tensor)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        for call in (lambda: dist.all_reduce(tensor), receiving.wait, lambda: dist.send(tensor, 1)):
            try:
                call()
            except dist.DistBackendError as error:
                print(str(error).splitlines()[0])
        dist.destroy_process_group()
    """)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, str(rank)],
            cwd=tmp_path,
            env=os.environ | LOOPBACK,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, -signal.SIGKILL]
    assert outputs[0].count("a rank has died") == 3


def test_a_program_that_names_no_backend_can_use_both_devices(run_python):
    code = """
        import torch, torch.distributed as dist
        assert dist.is_hccl_available()
        for backend in (None, "cpu:gloo"):
            dist.init_process_group(backend, store=dist.HashStore(), world_size=1, rank=0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            model(torch.ones(2)).sum().backward()
            dist.barrier()
            if backend is None:
                assert not torch.npu.is_initialized()
                dist.all_reduce(torch.ones(2).npu())
            dist.destroy_process_group()
    """
    assert "backend" not in run_python(code, **LOOPBACK).stderr
