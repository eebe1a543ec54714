from foothill._testing.distributed import init_pg, with_comms
from foothill._testing.skips import skipIfUnsupportMultiNPU
