"""Inputs and a small model that the tests of the compiler share."""

import torch
import torch.nn.functional as F
import torch_npu


def randn(*shape):
    return torch.randn(*shape).npu()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.rand(16))
        self.linear = torch.nn.Linear(16, 16)
        self.norm = torch.nn.BatchNorm1d(16)

    def forward(self, x):
        y = self.linear(torch_npu.npu_rms_norm(x, self.gamma)[0])
        return F.dropout(self.norm(F.gelu(y)), 0.25, self.training)
