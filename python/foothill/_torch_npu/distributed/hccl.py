"""Makes `hccl` a backend of torch.distributed. The backend itself is src/torch/distributed."""

import atexit
import dataclasses
import datetime
import os
import re
import socket
import zlib
from typing import Any

import torch.distributed as dist

from foothill import _C
from foothill._torch import distributed, failed_collectives, release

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
    distributed.register_hccl(_create, is_hccl_available)
    failed_collectives.install()
    atexit.register(_C.report_pending_failures)


def _create(group: Any, options: object) -> Any:
    megabytes = _buffer_megabytes(_checked_config(options))
    timeout = getattr(options, "op_timeout", None) or group.timeout
    gloo = release.make_gloo(group.store, group.group_rank, group.group_size, timeout)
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
