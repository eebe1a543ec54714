from foothill._torch_npu.profiler.output import analyse, tensorboard_trace_handler
from foothill._torch_npu.profiler.profiler import profile
