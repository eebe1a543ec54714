"""Tells the build backend that a build requires the PyTorch release it is compiled against."""

import importlib.metadata
import os
import re
from collections.abc import Mapping
from typing import Any

# The oldest release and the newest series. tools/test_torch.sh tests one: widen this to try it.
SUPPORTED = ("2.7.1", "2.14")
# build_wheel.py sets this variable. Other builds must have the version of the sdist.
NAME_TORCH_IN_VERSION = "FOOTHILL_NAME_TORCH_IN_VERSION"


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]


def require_supported(release: str, found: str) -> None:
    oldest, newest = SUPPORTED
    if _numbers(release) < _numbers(oldest) or _numbers(release)[:2] > _numbers(newest):
        raise SystemExit(f"Foothill needs PyTorch {oldest} to {newest}, but {found} {release}")


def torch_release() -> str:
    """The installed version without a suffix such as `+cpu`: those builds share one ABI."""
    try:
        release = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "Foothill builds against PyTorch: install torch first, or drop --no-build-isolation"
        ) from None
    require_supported(release, "this environment has")
    return release


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    release = torch_release()
    suffix = f"+torch{release}" if NAME_TORCH_IN_VERSION in os.environ else ""
    return {
        "version": settings["version"] + suffix,
        "dependencies": [f"torch=={release}", *settings["other-dependencies"]],
    }


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(torch_release())
