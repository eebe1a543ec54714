from foothill._npu.streams import current_stream
from foothill._npu.utils import current_device, device_count, set_device, synchronize
