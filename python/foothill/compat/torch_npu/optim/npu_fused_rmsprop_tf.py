from foothill._optim.rules import NpuFusedRMSpropTF
