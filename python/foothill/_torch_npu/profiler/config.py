"""Upstream's settings for a profile."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

from foothill import _C
from foothill._pickles.upstream_paths import defined_in

_UPSTREAM = "torch_npu.profiler.experimental_config"
Activity = defined_in("torch_npu._C._profiler")(_C.ProfilerActivity)


@functools.wraps(Activity, assigned=(), updated=())  # So it is safe to load wherever the class is.
def activity_from_zero(number: int) -> Any:
    """What stands for the class in pickles of release b1f41fa, which number its members from 0."""
    return (Activity.CPU, Activity.NPU)[number]


class _Constant(str, enum.Enum):
    """Upstream's are plain strings, and so is a pickle of one of these."""

    def __str__(self) -> str:
        return self.value

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (self.value,)


@defined_in(_UPSTREAM)
class ProfilerLevel(_Constant):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


@defined_in(_UPSTREAM)
class AiCMetrics(_Constant):
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


@defined_in(_UPSTREAM)
class ExportType(_Constant):
    Db = "db"
    Text = "text"


@defined_in(_UPSTREAM)
class HostSystem(_Constant):
    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


@defined_in(_UPSTREAM)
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

    def __getstate__(self) -> dict[str, Any]:
        """Upstream's attributes: private ones, with lists where this class allows less."""
        state = {f"_{name}": value for name, value in vars(self).items()}
        state["record_op_args"] = state.pop("_record_op_args")
        types = self.export_type or ExportType.Text
        state["_export_type"] = [types] if isinstance(types, str) else list(types)
        for name in ("_host_sys", "_mstx_domain_include", "_mstx_domain_exclude"):
            state[name] = list(state[name] or ())
        if not self._is_detailed():
            state["_aic_metrics"] = AiCMetrics.AiCoreNone
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name.removeprefix("_"): value for name, value in state.items()})

    def __eq__(self, other: object) -> bool:
        """Whether they ask for the same."""
        return (
            isinstance(other, _ExperimentalConfig) and self.__getstate__() == other.__getstate__()
        )

    def _is_detailed(self) -> bool:
        """Upstream too collects AI core metrics only from level 1 up."""
        return self.profiler_level in (ProfilerLevel.Level1, ProfilerLevel.Level2)

    def _not_collected(self) -> list[str]:
        """The settings that ask for something that the profile will lack."""
        wanted = {
            "aic_metrics": self._is_detailed() and self.aic_metrics != AiCMetrics.AiCoreNone,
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


@defined_in("torch_npu.profiler.profiler_interface")
def supported_activities() -> set[Any]:
    return {Activity.CPU, Activity.NPU}


@defined_in(_UPSTREAM)
def supported_profiler_level() -> set[ProfilerLevel]:
    return set(ProfilerLevel)


@defined_in(_UPSTREAM)
def supported_ai_core_metrics() -> set[AiCMetrics]:
    return set(AiCMetrics)


@defined_in(_UPSTREAM)
def supported_export_type() -> set[ExportType]:
    return set(ExportType)
