import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_the_example_prints_what_it_says(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(code)
    assert capsys.readouterr().out == code.rpartition("# ")[2]


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([\w./-]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
