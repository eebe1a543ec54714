from foothill._optim.rules import NpuFusedLamb
