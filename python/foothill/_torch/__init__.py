"""Every patch of PyTorch, and every use of its private names."""

# The first import of torch imports these modules, and must not find one of them half made.
import torch  # noqa: F401
