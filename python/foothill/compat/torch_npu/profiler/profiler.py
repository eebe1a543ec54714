from foothill._profiler.output import analyse, tensorboard_trace_handler
from foothill._profiler.session import profile
