"""Upstream's settings for a profile."""

import dataclasses
import enum
from collections.abc import Sequence


class ProfilerActivity(enum.Enum):
    CPU = 0
    NPU = 1


class ProfilerLevel(enum.StrEnum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics(enum.StrEnum):
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType(enum.StrEnum):
    Db = "db"
    Text = "text"


class HostSystem(enum.StrEnum):
    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


@dataclasses.dataclass
class _ExperimentalConfig:
    """Mostly asks for a chip's counters, which do not exist here."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool | None = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | Sequence[str] | None = ExportType.Text
    host_sys: Sequence[str] | None = None
    mstx_domain_include: Sequence[str] | None = None
    mstx_domain_exclude: Sequence[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def _not_collected(self) -> list[str]:
        """The settings that ask for something that the profile will lack."""
        # Upstream too collects AI core metrics only from level 1 up.
        detailed = self.profiler_level in (ProfilerLevel.Level1, ProfilerLevel.Level2)
        wanted = {
            "aic_metrics": detailed and self.aic_metrics != AiCMetrics.AiCoreNone,
            "export_type=Db": ExportType.Db in (self.export_type or ()),
            "gc_detect_threshold": self.gc_detect_threshold is not None,
        }
        for name in (
            "l2_cache",
            "record_op_args",
            "op_attr",
            "host_sys",
            "mstx_domain_include",
            "mstx_domain_exclude",
            "sys_io",
            "sys_interconnection",
        ):
            wanted[name] = bool(getattr(self, name))
        return [name for name, is_wanted in wanted.items() if is_wanted]


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


def supported_export_type() -> set[ExportType]:
    return set(ExportType)
