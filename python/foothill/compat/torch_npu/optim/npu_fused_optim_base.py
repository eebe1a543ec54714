from foothill._torch_npu.optim.base import NpuFusedOptimizerBase
