from torch.profiler import ProfilerAction

from foothill._profiler.session import Schedule
