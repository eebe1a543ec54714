"""Prints a cache key that changes whenever tools/build_wheel.py would make another wheel."""

import hashlib
import importlib.metadata
import platform
import sysconfig
from pathlib import Path

from pin_torch import torch_release

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("CMakeLists.txt", "cmake", "include", "pyproject.toml", "python", "src", "tools")


def main() -> None:
    release = torch_release()
    digest = hashlib.sha256()
    for source in map(ROOT.joinpath, SOURCES):
        for path in sorted([source, *source.rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(f"{path.relative_to(ROOT)} {path.stat().st_size}\n".encode())
                digest.update(path.read_bytes())
    # pip's and conda's builds of one release are made with different compilers and pybind11.
    torch = importlib.metadata.distribution("torch")
    digest.update(Path(str(torch.locate_file("torch/lib/libc10.so"))).read_bytes())
    system = "".join(platform.libc_ver())
    python = sysconfig.get_config_var("SOABI")
    print(f"foothill-torch{release}-{python}-{system}-{digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
