"""Makes the stock `triton` package compile Ascend's dialect, and run it on the `npu` device."""
