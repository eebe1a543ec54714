from foothill._optim.rules import NpuFusedAdamP
