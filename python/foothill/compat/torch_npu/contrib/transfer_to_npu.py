from foothill._torch.transfer_to_npu import redirect_cuda

redirect_cuda()
