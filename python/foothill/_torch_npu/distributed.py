"""Makes `hccl` a backend of torch.distributed. The backend itself is src/torch/distributed."""

import atexit
import dataclasses
import datetime
import functools
import os
import re
import socket
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from foothill import _C
from foothill._torch import failed_collectives

ProcessGroupHCCL = _C.ProcessGroupHCCL

_INTEGER_SETTINGS = (
    "hccl_buffer_size",
    "hccl_exec_timeout",
    "hccl_job_id",
    "hccl_op_expansion_mode",
    "hccl_sdma_qos",
    "hccl_world_rank_id",
    "qos_service_level",
    "qos_traffic_class",
)
_STRING_SETTINGS = (
    "group_name",
    "hccl_algo",
    "hccl_buffer_name",
    "hccl_retry_enable",
    "hccl_retry_params",
)


@dataclasses.dataclass
class Options:
    """Upstream's tuning of a chip's streams and buffers, none of which changes a result."""

    is_high_priority_stream: bool = False
    hccl_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    op_timeout: datetime.timedelta | None = None
    global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
    group_id: str = ""


def is_hccl_available() -> bool:
    return dist.is_gloo_available()


def register() -> None:
    if "hccl" in dist.Backend.backend_list:
        return
    ProcessGroupHCCL.Options = Options
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    vars(dist)["is_hccl_available"] = is_hccl_available
    c10d._new_process_group_helper = _with_cpu_unharmed(c10d._new_process_group_helper)
    c10d.destroy_process_group = _with_errors_told(c10d.destroy_process_group)
    dist.destroy_process_group = c10d.destroy_process_group
    failed_collectives.install()
    atexit.register(_C.report_untold_work)


def _create(group: Any, options: object) -> Any:
    megabytes = _buffer_megabytes(_checked_config(options))
    timeout = getattr(options, "op_timeout", None) or group.timeout
    gloo = dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, timeout)
    # Launchers on one host stand for several hosts, and each rank may be shown other devices.
    place = socket.gethostname(), *map(os.getenv, ("GROUP_RANK", "ASCEND_RT_VISIBLE_DEVICES"))
    return ProcessGroupHCCL(gloo, 1 + zlib.crc32(ascii(place).encode()), megabytes)


def _checked_config(options: object) -> dict[str, Any]:
    config: dict[str, Any] = getattr(options, "hccl_config", {})
    for names, kind, word in ((_INTEGER_SETTINGS, int, "int"), (_STRING_SETTINGS, str, "string")):
        for name in names:
            if name in config and not isinstance(config[name], kind):
                raise RuntimeError(
                    f"hccl_config: Value type of {name} should be {word}, but got {config[name]!r}"
                )
    return config


def _buffer_megabytes(config: dict[str, Any]) -> int:
    setting = os.environ.get("HCCL_BUFFSIZE", str(_C.HCCL_MEGABYTES))
    digits = re.match(r"\s*\+?(\d+)", setting)  # Upstream reads as strtol does.
    if digits is None or int(digits[1]) == 0:
        raise RuntimeError(f"HCCL_BUFFSIZE should be positive, but got {setting!r}")
    return int(config.get("hccl_buffer_size") or digits[1])


def _with_errors_told(destroy: Callable[..., None]) -> Callable[..., None]:
    """An error from within the backend would leave the group half destroyed."""

    @functools.wraps(destroy)
    def destroy_process_group(group: dist.ProcessGroup | None = None) -> None:
        destroy(group)
        _C.report_untold_work()

    return destroy_process_group


def _with_cpu_unharmed(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """Undoes two things that a new device and backend do to programs that never use them."""

    @functools.wraps(make_group)
    def make(size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
        # Where no backend is named, PyTorch would now serve the accelerator alone.
        if backend == dist.Backend.UNDEFINED:
            backend = "cpu:gloo,npu:hccl"
        group, store = make_group(size, rank, ranks, backend, *args, **kwargs)
        # And once any plug-in exists, it gives a "device:backend" list no default backend.
        if isinstance(group, dist.ProcessGroup) and ":" in backend:
            names = dist.BackendConfig(backend).get_device_backend_map().values()  # type: ignore[arg-type]
            if default := next((name for name in ("nccl", "gloo", "hccl") if name in names), None):
                group._set_default_backend(dist.Backend.backend_type_map[default])
        return group, store

    return make


def _rows_by_rank(
    tensor: torch.Tensor, sizes: Sequence[int] | None, group: dist.ProcessGroup | None
) -> list[torch.Tensor]:
    return list(
        tensor.split(list(sizes)) if sizes else tensor.tensor_split(dist.get_world_size(group))
    )


def all_gather_into_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Rank r contributes `output_split_sizes[r]` rows."""
    if c10d._rank_not_in_group(group):
        return None
    return dist.all_gather(_rows_by_rank(output, output_split_sizes, group), input, group, async_op)


def reduce_scatter_tensor_uneven(
    output: torch.Tensor,
    input: torch.Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Rank r receives `input_split_sizes[r]` rows of the reduction."""
    if c10d._rank_not_in_group(group):
        return None
    parts = _rows_by_rank(input, input_split_sizes, group)
    return dist.reduce_scatter(output, parts, op, group, async_op)
