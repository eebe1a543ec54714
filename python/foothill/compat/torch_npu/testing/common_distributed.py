from foothill._torch_npu.testing.distributed import init_pg, with_comms
from foothill._torch_npu.testing.skips import skipIfUnsupportMultiNPU
