"""Who has PyTorch's one out-of-tree device. A dormant Foothill loads only this module."""

import torch


def owner() -> str | None:
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name
