"""`triton.backends.ascend`."""
