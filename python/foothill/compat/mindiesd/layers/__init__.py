from . import register_ops
from .flash_attn.attention_forward import attention_forward
