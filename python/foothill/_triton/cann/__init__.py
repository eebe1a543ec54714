"""`triton.language.extra.cann`."""

from foothill._triton.cann import extension, libdevice

__all__ = ["extension", "libdevice"]
