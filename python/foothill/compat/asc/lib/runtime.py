from foothill._torch_npu.npu.streams import current_stream
from foothill._torch_npu.npu.utils import current_device, device_count, set_device, synchronize
