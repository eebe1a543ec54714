"""The front end of the kernel language. The machine that it drives is in src/aicore."""

# A pickle may import one of these modules first, and the extension must load after torch.
import torch  # noqa: F401
