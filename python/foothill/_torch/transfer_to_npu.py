"""Redirects a CUDA script to the npu, for `torch_npu.contrib.transfer_to_npu`.

That is the reason for every change here: each place where a script names CUDA must take it for npu.
"""

import functools
import inspect
import re
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch.utils import _triton

from foothill import _C
from foothill._torch.device import allow_on_lazy_parameters
from foothill._torch.patching import Function, patch

npu: Any = torch.get_device_module("npu")

_CUDA_DEVICE = re.compile(r"cuda(:\d+)?")
# Factories that are written by hand, and so have no schema to be found by.
_FACTORIES = {"as_tensor", "asarray", "new", "new_tensor", "tensor", "sparse_csr_tensor"}


@functools.cache
def redirect_cuda(profile: type) -> None:
    """Changes torch for the rest of the process. `profile` takes the place of its profiler."""
    _redirect_cuda_module()
    _redirect_tensors()
    _redirect_modes()
    _redirect_distributed()
    _redirect_triton()
    torch.serialization.register_package(0, lambda storage: None, _restore_cuda_storage)
    patch(torch.serialization, "_get_restore_location", _restore_by_npu_keys)
    _replace(torch.profiler, profile=profile)


def _to_npu(value: Any) -> Any:
    """An npu for a CUDA device or its name. Only whole names count, so paths are safe."""
    if isinstance(value, str):
        return (
            "npu" + value[4:]
            if value.startswith("cuda") and _CUDA_DEVICE.fullmatch(value)
            else value
        )
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    return value


def _redirected(function: Function) -> Function:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: _to_npu(value) for name, value in kwargs.items()}
        if kwargs.get("device_ids"):
            kwargs["device_ids"] = [_to_npu(device) for device in kwargs["device_ids"]]
        return function(*[_to_npu(value) for value in args], **kwargs)

    # TorchScript knows PyTorch's functions by their identity.
    if operator := torch.jit._builtins._find_builtin(function):
        torch.jit._builtins._register_builtin(redirected, operator)
    return redirected


def _replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _redirect(owner: Any, *names: str) -> None:
    _replace(owner, **{name: _redirected(getattr(owner, name)) for name in names})


def _mirror(cuda: ModuleType, ours: ModuleType) -> None:
    """Gives `cuda` the npu's version of every name that both have."""
    for name, value in vars(ours).items():
        if name.startswith("__") or not hasattr(cuda, name):
            continue
        if isinstance(value, ModuleType):
            is_submodule = value.__name__ == f"{ours.__name__}.{name}"
            if is_submodule and inspect.ismodule(getattr(cuda, name)):
                _mirror(getattr(cuda, name), value)
        elif name in getattr(ours, "__all__", ()) or (ours is npu and not name.startswith("_")):
            setattr(cuda, name, _accepting_cuda(value))


@functools.cache
def _accepting_cuda(value: Any) -> Any:
    if inspect.isfunction(value):
        return _redirected(value)
    if inspect.isclass(value):
        _redirect(value, *(name for name in ("__new__", "__init__") if name in vars(value)))
    return value


def _redirect_cuda_module() -> None:
    _mirror(torch.cuda, npu)
    # Upstream has no float64 tensor type to offer.
    _replace(torch.cuda, CUDAGraph=npu.NPUGraph, DoubleTensor=npu.FloatTensor)
    for name in ("_record_memory_history", "_snapshot", "_dump_snapshot"):
        setattr(torch.cuda.memory, name, _redirected(getattr(npu.memory, name)))
    # Beside Triton, Dynamo probes for a GPU's tensor memory accelerator by its compute capability.
    probes = (name for name in vars(_triton) if name.startswith("has_") and "_tma" in name)
    _replace(_triton, **dict.fromkeys(probes, lambda: False))


def _redirect_triton() -> None:
    """NVIDIA's driver would take the redirected `torch.cuda` for a GPU, and get every launch."""
    try:
        from triton.backends import backends
    except ImportError:
        return
    if "nvidia" in backends:
        _replace(backends["nvidia"].driver, is_active=staticmethod(lambda: False))


def _redirect_tensors() -> None:
    # `with torch.device(...)` remembers the factories, and must remember the originals.
    torch.utils._device._device_constructors()
    takes_device = _FACTORIES | {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::") and any(a.name == "device" for a in schema.arguments)
    }
    for owner in (torch, torch.Tensor):
        _redirect(owner, *(n for n in takes_device if inspect.isroutine(getattr(owner, n, None))))
    _redirect(torch.fft, "fftfreq", "rfftfreq")
    _redirect(torch.nn.Module, "to", "to_empty")
    _redirect(torch.UntypedStorage, "to")

    def cuda(tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        index = npu.utils._get_device_index(_to_npu(device))
        options = dict(zip(("non_blocking", "memory_format"), args, strict=False)) | kwargs
        return tensor.to(torch.device("npu", index), **options)

    _replace(torch.Tensor, cuda=cuda, is_cuda=property(lambda tensor: tensor.device.type == "npu"))
    allow_on_lazy_parameters(torch.Tensor.to)


def _stand_in(original: type) -> type:
    """For a C++ class, which cannot be changed: makes and recognises the original's instances."""

    class Meta(type(original)):  # type: ignore[misc]
        __call__ = staticmethod(_redirected(original))

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    return Meta(original.__name__, (original,), {"__module__": original.__module__})


def _redirect_modes() -> None:
    _redirect(
        torch,
        "get_device_module",
        "set_default_device",
        "get_autocast_dtype",
        "is_autocast_enabled",
    )
    _redirect(torch.utils._device.DeviceContext, "__init__")
    _redirect(torch.amp, "custom_bwd", "custom_fwd")
    scaler = torch.amp.GradScaler.__init__
    scaler.__defaults__ = tuple(map(_to_npu, scaler.__defaults__ or ()))
    _redirect(torch.amp.GradScaler, "__init__")
    _redirect(torch.amp.autocast, "__init__")
    _replace(torch, Generator=_stand_in(torch.Generator))


def _redirect_distributed() -> None:
    from torch.distributed import device_mesh, fsdp

    patch(dist.Backend, "__new__", _parse_backend)
    _replace(dist, is_nccl_available=vars(dist)["is_hccl_available"])
    _replace(dist, ProcessGroupNCCL=_C.ProcessGroupHCCL)
    _redirect(dist, "init_process_group", "new_group", "init_device_mesh")
    _redirect(dist.ProcessGroup, "_get_backend")
    _redirect(device_mesh, "init_device_mesh")
    for wrapper in (
        device_mesh.DeviceMesh,
        fsdp.FullyShardedDataParallel,
        torch.nn.parallel.DistributedDataParallel,
    ):
        _redirect(wrapper, "__init__")


def _parse_backend(original: Function, cls: type, name: str) -> str:
    """Every name of a backend passes through here, alone or in a "device:backend" list."""
    return original(cls, name).replace("nccl", "hccl").replace("cuda:", "npu:")


def _restore_cuda_storage(storage: Any, location: str) -> Any:
    """Serves checkpoints that were saved on a GPU, and `map_location="cuda"`."""
    if not _CUDA_DEVICE.fullmatch(location):
        return None
    return torch.serialization.default_restore_location(storage, _to_npu(location))


def _restore_by_npu_keys(original: Function, map_location: Any) -> Any:
    """In `map_location={"cuda:0": "cuda:1"}`, the key also stands for the npu of that index."""
    if isinstance(map_location, dict):
        map_location = {_to_npu(key): to for key, to in map_location.items()} | map_location
    return original(map_location)
