from foothill._torch_npu.optim.rules import NpuFusedAdam
