"""The Markdown pages of the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[3]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})


def on_one_line(text):
    return " ".join(text.split())
