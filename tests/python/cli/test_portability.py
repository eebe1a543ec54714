"""What `foothill run` says of the examples. The docs' tests run the unportable one."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
PORTABLE = ["matmul_leaky_relu", "softmax", "vector_add"]


def test_the_example_kernels_are_clean_under_strict(foothill_command):
    code = """
        import runpy, sys
        for path in sys.argv[1:]:
            runpy.run_path(path, run_name="__main__")
    """
    paths = [ROOT / "examples" / f"{name}.py" for name in PORTABLE]
    result = foothill_command("run", "--strict", "program.py", *paths, code=code)
    assert result.stdout.count("largest error:") == len(PORTABLE)
    assert result.stderr.startswith("\nFoothill on Ascend910B3: no hazards\n")
