"""Whether Foothill serves Triton in this process, and whether it can serve this release."""

from foothill import _startup

# Those that PyTorch 2.9 to 2.14 pin.
RELEASES = ("3.5", "3.6", "3.7", "3.8")


def is_active() -> bool:
    _startup.autoload()
    return _startup.dormant_reason() is None


def require_release(version: str) -> None:
    if ".".join(version.split(".")[:2]) not in RELEASES:
        raise ImportError(
            f"Foothill runs kernels with Triton {RELEASES[0]} to {RELEASES[-1]}, not {version}: "
            f"install one with `pip install 'triton=={RELEASES[-1]}.*'`"
        )
