"""Where upstream defines the names of `torch.npu`, for pickles."""

import inspect
import sys
from types import ModuleType

from foothill._pickles.upstream_paths import defined_in

_OURS = "foothill._torch_npu.npu"
_UPSTREAM = "torch_npu.npu"

# The names that upstream has at another path than we do, by its module.
_ELSEWHERE = {
    "": """
        are_compatible_impl_enabled can_device_access_peer device_count get_device_capability
        get_device_name get_device_properties init is_available is_initialized mem_get_info
        use_compatible_impl
    """,
    "._backends": "get_soc_version",
    "._format": "Format",
    "._recovery": "restart_device stop_device",
    ".amp.autocast_mode": "autocast",
    ".amp.grad_scaler": "GradScaler",
    ".memory": "memory_snapshot",
    ".mstx": "mstx",
    ".npu_config": "CubeMathType",
    ".utils": "StreamContext current_stream default_stream set_op_timeout_ms set_stream stream",
}
_NAME_THERE = {"CubeMathType": "_CubeMathType"}
_MODULE_OF = {name: module for module, names in _ELSEWHERE.items() for name in names.split()}


def rename_definitions(npu: ModuleType) -> None:
    for name, value in (vars(npu) | vars(npu.amp)).items():
        is_defined = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
        if is_defined and not name.startswith("_") and value.__module__.startswith(f"{_OURS}."):
            module = _MODULE_OF.get(name, value.__module__.removeprefix(_OURS))
            defined_in(_UPSTREAM + module, _NAME_THERE.get(name))(value)


def provide_modules(npu: ModuleType) -> None:
    """Makes each of those paths importable. `torch_npu.npu` must already be an alias of `npu`."""
    names = vars(npu) | vars(npu.amp)
    for name, module in _MODULE_OF.items():
        path = _UPSTREAM + module
        if path not in sys.modules:
            parent, _, child = path.rpartition(".")
            sys.modules[path] = ModuleType(path)
            vars(sys.modules[parent]).setdefault(child, sys.modules[path])
        setattr(sys.modules[path], _NAME_THERE.get(name, name), names[name])
