"""The choice of backend."""

import enum


class Backend(enum.Enum):
    Model = "Model"
    NPU = "NPU"


def set_platform(backend: Backend | str) -> None:
    """Both backends are the same machine here, and FOOTHILL_CHIP says which chip it is."""
    if not isinstance(backend, Backend) and backend not in Backend.__members__:
        raise ValueError(f"set_platform: backend must be Model or NPU, but got {backend!r}")
