from pathlib import Path


def test_a_cuda_script_runs_on_the_npu(run_python):
    run_python(Path(__file__).with_name("cuda_script.py").read_text(), GLOO_SOCKET_IFNAME="lo")
