"""The parts of saving and copying an npu tensor that PyTorch does in Python.

src/torch/device/memory/serialization.cpp puts the format into the metadata, and takes it out.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch import _utils, _weights_only_unpickler, serialization

from foothill._pickles.upstream_paths import defined_in
from foothill._torch.patching import Function, patch


@defined_in("torch_npu.utils.storage")
def _rebuild_npu_tensor(
    storage: torch.TypedStorage,
    storage_offset: int,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    requires_grad: bool,
    backward_hooks: Any,
    npu_storage_info: int | bool,
) -> torch.Tensor:
    """How torch_npu before 2.1 saved a tensor: as a CPU one, with its format's number or a flag."""
    map_location, is_read = _running_load()
    # As upstream does, it stays on the CPU only if `map_location` is that device or its name.
    on_cpu = isinstance(map_location, str | torch.device) and "cpu" in str(map_location)
    to_npu = storage._untyped_storage.device.type == "cpu" and not on_cpu
    if to_npu and not is_read:
        storage._untyped_storage = storage._untyped_storage.to(device=torch.device("npu"))
    tensor = _utils._rebuild_tensor(storage, storage_offset, size, stride)
    if to_npu:
        tensor = tensor.to("npu")
    if tensor.device.type == "npu" and not isinstance(npu_storage_info, bool):
        cast = torch.ops.npu.npu_format_cast(tensor, npu_storage_info)
        if is_read:
            tensor = cast
        else:
            _copy_format(cast.untyped_storage(), tensor.untyped_storage())
    tensor.requires_grad = requires_grad
    tensor._backward_hooks = backward_hooks
    return _utils._restore_device_fake_mode(tensor)


def _running_load() -> tuple[object, bool]:
    """Its `map_location`, which PyTorch does not pass on, and whether the storages hold their data.

    A file that is no zip archive has the data last. A copy of a storage would then never get it.
    """
    is_read = {"_load": True, "_legacy_load": False}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(serialization) and frame.f_code.co_name in is_read:
            return frame.f_locals["map_location"], is_read[frame.f_code.co_name]
        frame = frame.f_back
    return None, True


def _copy_format(source: torch.UntypedStorage, target: torch.UntypedStorage) -> None:
    def over(storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    _utils.set_tensor_metadata(over(target), _utils.get_tensor_metadata(over(source)))


def _deepcopy_with_format(
    original: Function, self: torch.TypedStorage, memo: dict[Any, Any]
) -> torch.TypedStorage:
    """PyTorch copies a storage's bytes alone."""
    copied = original(self, memo)
    if self._untyped_storage.device.type == "npu":
        _copy_format(self._untyped_storage, copied._untyped_storage)
    return copied


def _safe_under_former_paths(original: Function) -> dict[str, Any]:
    """What a program marks as safe for `weights_only` is so under its path in a stored file too."""
    from foothill._pickles import migration

    safe = original()
    return migration.former_paths(safe.values()) | safe


def install() -> None:
    serialization.add_safe_globals([_rebuild_npu_tensor])
    patch(_weights_only_unpickler, "_get_user_allowed_globals", _safe_under_former_paths)
    patch(torch.TypedStorage, "_deepcopy", _deepcopy_with_format)
