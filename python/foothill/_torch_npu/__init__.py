"""What `torch_npu` names."""

# The first import of torch imports these modules, and must not find one of them half made.
import torch  # noqa: F401
