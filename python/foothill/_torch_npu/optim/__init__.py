"""The optimisers of `torch_npu.optim`."""
