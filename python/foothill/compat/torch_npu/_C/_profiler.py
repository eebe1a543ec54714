from foothill._torch_npu.profiler.config import Activity as ProfilerActivity
