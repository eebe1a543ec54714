from torch.profiler import ProfilerAction

from foothill._torch_npu.profiler.profiler import Schedule
