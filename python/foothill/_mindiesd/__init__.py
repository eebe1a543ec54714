"""The Python side of MindIE-SD's attention. Its operators are `torch.ops.mindiesd`."""
