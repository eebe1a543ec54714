from foothill._torch_npu.npu.graphs import _NPUTaskGroupHandle
from foothill._torch_npu.npu.npu_config import _npu_getOption

from . import _distributed_c10d, _profiler
