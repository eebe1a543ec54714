from foothill._npu.graphs import _NPUTaskGroupHandle

from . import _distributed_c10d
