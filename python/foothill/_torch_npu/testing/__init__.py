"""What `torch_npu.testing` names."""
