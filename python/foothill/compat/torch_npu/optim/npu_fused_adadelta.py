from foothill._optim.rules import NpuFusedAdadelta
