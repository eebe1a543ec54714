"""What `torch_npu.distributed` names."""
