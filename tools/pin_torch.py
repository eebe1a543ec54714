"""Tells the build backend that a build requires the PyTorch release it is compiled against."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any


def torch_release() -> str:
    """The installed version without a suffix such as `+cpu`: those builds share one ABI."""
    try:
        return importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "Foothill builds against PyTorch: install torch first, or drop --no-build-isolation"
        ) from None


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    return {"dependencies": [f"torch=={torch_release()}", *settings["other-dependencies"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    return {"dependencies": True}


if __name__ == "__main__":
    print(torch_release())
