from foothill._torch_npu.optim.standard import NpuFusedAdadelta
