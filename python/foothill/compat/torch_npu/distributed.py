from torch.distributed import is_available

from foothill._torch_npu.distributed import (
    all_gather_into_tensor_uneven,
    is_hccl_available,
    reduce_scatter_tensor_uneven,
)
