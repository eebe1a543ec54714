"""Tells the build backend that a build requires the PyTorch release it is compiled against."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

# tools/test_torch.sh tests a release. Add one here to try it.
SUPPORTED = ("2.10", "2.13", "2.14")


def torch_release() -> str:
    """The installed version without a suffix such as `+cpu`: those builds share one ABI."""
    try:
        release = importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "Foothill builds against PyTorch: install torch first, or drop --no-build-isolation"
        ) from None
    if ".".join(release.split(".")[:2]) not in SUPPORTED:
        raise SystemExit(
            f"Foothill needs PyTorch {', '.join(SUPPORTED[:-1])} or {SUPPORTED[-1]}, but this "
            f"environment has {release}. Install one of those, or build in a new environment"
        )
    return release


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [f"torch=={torch_release()}", *settings["other-dependencies"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(torch_release())
