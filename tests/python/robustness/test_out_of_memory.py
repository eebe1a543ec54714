from pathlib import Path


def test_operators_raise_and_then_work_when_the_host_or_the_device_runs_out(run_python):
    program = Path(__file__).with_name("short_of_memory.py").read_text()
    # Otherwise malloc keeps freed memory, and the host's limit is never met.
    report = run_python(program, OMP_NUM_THREADS=2, MALLOC_MMAP_THRESHOLD_=1 << 16).stdout
    assert len(report.splitlines()) == 6
    for line in report.splitlines():
        assert all(int(refusals) > 0 for refusals in line.split()[-2:]), line
