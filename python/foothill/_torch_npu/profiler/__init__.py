"""What `torch_npu.profiler` names, on PyTorch's profiler."""
