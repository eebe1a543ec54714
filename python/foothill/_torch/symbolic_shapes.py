"""Questions about symbolic sizes. PyTorch calls their module experimental."""

from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    guard_or_false,
    statically_known_true,
    sym_eq,
)

__all__ = ["free_symbols", "guard_or_false", "statically_known_true", "sym_eq"]
