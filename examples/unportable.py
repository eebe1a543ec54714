"""Runs here, but would fail, stall or go wrong on a chip. `foothill run` says where and why."""

import torch
import torch.nn.functional as F

x = torch.randn(4096, 256, device="npu")
angles = torch.linspace(0, 1, 128, dtype=torch.float64).npu()
x = x * angles.repeat_interleave(2).float().cos()

for _ in range(3):
    covariance = x.T @ x / len(x)
    x = F.gelu(x @ torch.linalg.inv(covariance))

with torch.npu.stream(torch.npu.Stream()):
    total = x.sum()
torch.npu.synchronize()
print("finite:", total.isfinite().item())
