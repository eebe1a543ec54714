from foothill._torch.transfer_to_npu import redirect_cuda
from foothill._torch_npu.profiler.profiler import profile

redirect_cuda(profile)
