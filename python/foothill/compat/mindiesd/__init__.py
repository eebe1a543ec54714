"""MindIE-SD's names for what Foothill implements."""

from foothill import _startup

_startup.require(__name__)

import torch_npu

from . import layers, utils
from .layers import attention_forward

__all__ = ["attention_forward"]
