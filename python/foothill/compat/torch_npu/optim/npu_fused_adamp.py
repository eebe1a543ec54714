from foothill._torch_npu.optim.adamp import NpuFusedAdamP
