"""Devices: how many there are, what they are, and which is current."""

import torch

from foothill import _C

__all__ = [
    "current_device",
    "device_count",
    "get_device_name",
    "init",
    "is_available",
    "is_initialized",
    "set_device",
    "synchronize",
]

Device = torch.device | str | int | None


def _get_device_index(device: Device) -> int:
    """The index of an existing npu. None, and a device without an index, mean the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = device.index
    if device is None:
        return _C.current_device()
    if not 0 <= device < device_count():
        raise RuntimeError(
            f"Invalid device npu:{device}: there are {device_count()} devices "
            "(FOOTHILL_DEVICES sets how many)"
        )
    return device


def is_available() -> bool:
    return True


def device_count() -> int:
    return _C.device_count()


def init() -> None:
    """Counts as a use of the device, so children forked from now on cannot use it."""
    _C.initialize()


def is_initialized() -> bool:
    return _C.is_initialized()


def _is_in_bad_fork() -> bool:
    return _C.is_in_bad_fork()


_lazy_init = init


def current_device() -> int:
    init()
    return _C.current_device()


def set_device(device: Device) -> None:
    init()
    _C.set_current_device(_get_device_index(device))


def get_device_name(device_name: Device = None) -> str:
    _get_device_index(device_name)
    return _C.current_chip().name


def synchronize(device: Device = None) -> None:
    """Returns at once: every operator has finished by the time its call returns."""
    init()
    _get_device_index(device)
