"""How the operators of `torch.ops` become those of `torch_npu`."""
