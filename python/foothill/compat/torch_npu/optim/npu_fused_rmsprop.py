from foothill._optim.rules import NpuFusedRMSprop
