from foothill._torch_npu.utils.cann_version import get_cann_version
from foothill._torch_npu.utils.chip_only import register_asd_hook, set_asd_loss_scale

from . import cpp_extension, flops_count, storage
from .flops_count import FlopsCounter
