from torch.profiler import ProfilerAction

from foothill._profiler.config import (
    AiCMetrics,
    ExportType,
    HostSystem,
    ProfilerActivity,
    ProfilerLevel,
    _ExperimentalConfig,
    supported_activities,
    supported_ai_core_metrics,
    supported_export_type,
    supported_profiler_level,
)
from foothill._profiler.session import schedule

from . import dynamic_profile
from .profiler import profile, tensorboard_trace_handler
