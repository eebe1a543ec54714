from foothill._optim.rules import NpuFusedAdamW
