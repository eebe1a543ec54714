from pathlib import Path


def test_a_cuda_script_runs_on_the_npu(run_python):
    folder = Path(__file__).parent
    run_python((folder / "cuda_script.py").read_text(), GLOO_SOCKET_IFNAME="lo", PYTHONPATH=folder)
