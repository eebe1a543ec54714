from foothill._optim.rules import NpuFusedSGD
