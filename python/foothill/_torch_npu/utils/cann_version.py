"""The CANN release whose behaviour Foothill follows, for programs that branch on it."""

import re

_RELEASE = (9, 1, 0)
_MODULES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """Empty for a module that is not installed, such as the driver."""
    return ".".join(map(str, _RELEASE)) if module in _MODULES else ""


def _is_gte_cann_version(version: str, module: str = "CANN") -> bool:
    """Whether our release is `version` or later. As upstream does, says no to a malformed one."""
    if module == "DRIVER":
        raise RuntimeError("When the module is DRIVER, IsGteCANNVersion is not supported.")
    # A candidate such as 9.1.RC1 comes before 9.1.0.
    parts = re.match(r"(\d+)\.(\d+)\.(?:(\d+)|[A-Za-z])", version)
    if parts is None or module not in _MODULES:
        return False
    return tuple(int(part or -1) for part in parts.groups()) <= _RELEASE
