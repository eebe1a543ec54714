"""PyTorch counts the host's cores, although a container may use only a few of them at once."""

import torch

from foothill import _C
from foothill._support import threads


def fit_to_quota() -> None:
    # PyTorch does not tell whether set_num_threads was called. During its import, it cannot be.
    if not getattr(torch.__spec__, "_initializing", False) or threads.deciding_variable():
        return
    if (quota := _C.cpu_quota()) and (most := threads.most_under(quota)) < torch.get_num_threads():
        torch.set_num_threads(most)
