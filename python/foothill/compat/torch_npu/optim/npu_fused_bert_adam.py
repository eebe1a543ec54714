from foothill._optim.rules import NpuFusedBertAdam
