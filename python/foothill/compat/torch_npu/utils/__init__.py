from foothill._cann import get_cann_version
from foothill._chip_only import register_asd_hook, set_asd_loss_scale

from . import cpp_extension, flops_count, storage
from .flops_count import FlopsCounter
