from foothill._optim.rules import NpuFusedAdam
