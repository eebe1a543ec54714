from foothill._profiler.config import Activity as ProfilerActivity
