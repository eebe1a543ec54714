from foothill._npu.graphs import _NPUTaskGroupHandle
from foothill._npu.npu_config import _npu_getOption

from . import _distributed_c10d, _profiler
