"""Questions about symbolic sizes. PyTorch calls their module experimental."""

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true, sym_eq

from foothill._torch.release import guard_or_false

__all__ = ["free_symbols", "guard_or_false", "statically_known_true", "sym_eq", "traced_size"]


def traced_size(size: int | torch.SymInt) -> int:
    """What it was in the call that is traced, with no guard. -1 if it depends on data."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint if isinstance(hint, int) else -1
