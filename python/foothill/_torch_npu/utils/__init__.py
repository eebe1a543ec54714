"""What `torch_npu.utils` names."""
