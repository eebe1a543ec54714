from foothill._torch_npu.optim.lamb import NpuFusedLamb
