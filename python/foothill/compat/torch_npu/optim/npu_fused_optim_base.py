from foothill._optim.base import NpuFusedOptimizerBase
