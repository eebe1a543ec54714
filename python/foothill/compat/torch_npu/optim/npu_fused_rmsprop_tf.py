from foothill._torch_npu.optim.rmsprop_tf import NpuFusedRMSpropTF
