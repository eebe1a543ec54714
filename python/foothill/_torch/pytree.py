"""PyTorch's walks over nested containers, which have no public name."""

from torch.utils._pytree import tree_any, tree_leaves, tree_map, tree_map_only

__all__ = ["tree_any", "tree_leaves", "tree_map", "tree_map_only"]
