"""What `foothill run` says of the examples."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[3]
PORTABLE = ["matmul_leaky_relu", "softmax", "vector_add"]


def test_the_unportable_example_gives_the_report_in_the_docs(foothill_command):
    page = (ROOT / "docs/ci.md").read_text()
    shown = re.search(r"^\$ (\w+)=(\S+) foothill (.*?)\n(.*?)```", page, re.DOTALL | re.MULTILINE)
    variable, value, arguments, report = shown.groups()
    result = foothill_command(*shlex.split(arguments), cwd=ROOT, variables={variable: value})
    assert result.stderr[result.stderr.index("Foothill on ") :] == report


def test_the_other_examples_are_clean_under_strict(foothill_command):
    code = """
        import runpy, sys
        for path in sys.argv[1:]:
            runpy.run_path(path, run_name="__main__")
    """
    paths = [ROOT / "examples" / f"{name}.py" for name in PORTABLE]
    result = foothill_command("run", "--strict", "program.py", *paths, code=code)
    assert result.stdout.count("largest error:") == len(PORTABLE)
    assert result.stderr.startswith("\nFoothill on Ascend910B3: no hazards\n")
