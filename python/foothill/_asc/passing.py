"""How the host's values become a kernel's arguments."""

import copy
import dataclasses
import enum
import types
from typing import Any

import numpy as np
import torch

from foothill._asc.dtypes import DataType
from foothill._asc.integers import Int
from foothill._asc.tensors import GlobalAddress
from foothill._npu import Format

_BASE_FORMATS = (Format.ND, Format.NCHW, Format.NHWC, Format.NCDHW)
_FRACTAL_ROWS = 16
_SHARED = (enum.Enum, type, types.ModuleType, GlobalAddress)


def _map_fields(value: Any, convert: Any) -> Any:
    """A copy of a structure, with `convert` applied to each field. Anything else is returned."""
    if isinstance(value, _SHARED) or callable(value):
        return value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(convert, value))
    if type(value) in (tuple, list):
        return type(value)(map(convert, value))
    if type(value) is dict:
        return {key: convert(item) for key, item in value.items()}
    twin = copy.copy(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = list(getattr(twin, "__dict__", ()))
    for name in names:
        object.__setattr__(twin, name, convert(getattr(value, name)))
    return twin


def by_value(value: Any) -> Any:
    """One block's own copy of an argument."""
    if type(value) in (int, Int) or isinstance(value, np.integer):
        return Int(value)
    return _map_fields(value, by_value)


class Loans:
    """Lends the tensors among a launch's arguments to the machine."""

    def __init__(self, kernel: str, machine: Any) -> None:
        self._kernel = kernel
        self._machine = machine
        self._kept: list[object] = []
        self._fractals: list[tuple[torch.Tensor, torch.Tensor, GlobalAddress]] = []

    def lend(self, argument: str, value: Any) -> Any:
        """`value`, with an address in place of each tensor in it."""
        if isinstance(value, np.ndarray):
            if not value.flags.writeable or min(value.strides, default=0) < 0:
                raise ValueError(
                    f"{self._kernel}: {argument} must be writable and have no negative stride"
                )
            value = torch.from_numpy(value)
        if not isinstance(value, torch.Tensor):
            return _map_fields(value, lambda field: self.lend(argument, field))
        if value.device.type not in ("npu", "cpu") or value.layout != torch.strided:
            raise TypeError(
                f"{self._kernel}: {argument} must be a dense npu or cpu tensor, but got a "
                f"{value.layout} one on {value.device}"
            )
        stored = Format(torch.ops.npu.get_npu_format(value)) if value.is_npu else Format.ND  # type: ignore[attr-defined]
        if stored in _BASE_FORMATS:
            return self._address(argument, value)
        return self._lend_fractals(argument, value.detach(), stored)

    def settle(self) -> None:
        """Carries what the kernel wrote to NZ arguments back to their logical order."""
        for tensor, fractals, address in self._fractals:
            if address._view.was_written():
                rows, columns = tensor.shape[-2:]
                tensor.copy_(fractals.transpose(-3, -2).flatten(-2)[..., :rows, :columns])

    def _address(self, argument: str, tensor: torch.Tensor) -> GlobalAddress:
        name = "uint8" if tensor.dtype is torch.bool else str(tensor.dtype).removeprefix("torch.")
        if name not in DataType.__members__:
            raise TypeError(
                f"{self._kernel}: {argument} must be bool or one of "
                f"{', '.join(DataType.__members__)}, but got {name}"
            )
        self._kept.append(storage := tensor.untyped_storage())
        data = tensor.data_ptr()
        if tensor.numel() == 0 or data == 0:
            return GlobalAddress._of(self._machine.lend(0, 0, 0, 0, name), DataType[name])
        offset = int(tensor.storage_offset()) * tensor.itemsize
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        view = self._machine.lend(
            data - offset, storage.nbytes(), offset, (last + 1) * tensor.itemsize, name
        )
        return GlobalAddress._of(view, DataType[name])

    def _lend_fractals(self, argument: str, tensor: torch.Tensor, stored: Format) -> GlobalAddress:
        """Foothill keeps an NZ tensor in its logical order, but a kernel expects the chip's."""
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if not stored.name.startswith("FRACTAL_NZ") or not is_whole or tensor.dim() < 2:
            raise NotImplementedError(
                f"{self._kernel}: {argument} must be in a base format or a whole FRACTAL_NZ "
                f"tensor, but got {'one' if is_whole else 'a view of one'} in {stored}"
            )
        if stored is Format.FRACTAL_NZ:
            width = 32 if tensor.itemsize == 1 else 16
        else:
            width = int(stored.name.rpartition("_")[2])
        rows, columns = tensor.shape[-2:]
        padded = torch.nn.functional.pad(
            tensor.cpu(), (0, -columns % width, 0, -rows % _FRACTAL_ROWS)
        )
        fractals = padded.unflatten(-1, (-1, width)).transpose(-3, -2).contiguous()
        address = self._address(argument, fractals)
        self._fractals.append((tensor, fractals, address))
        return address
