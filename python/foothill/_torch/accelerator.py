"""The current accelerator's streams and memory. `torch.accelerator` grows with each release."""

import torch

DEVICE_TYPE: int = torch._C._autograd.DeviceType.PrivateUse1.value

# These take an index or a stream as it is. The public forms check it, or flatten the result.
get_stream = torch._C._accelerator_getStream
set_stream = torch._C._accelerator_setStream
synchronize = torch._C._accelerator_synchronizeDevice
nested_memory_stats = torch._C._accelerator_getDeviceStats

empty_cache = torch.accelerator.empty_cache
get_memory_info = torch.accelerator.get_memory_info
memory_stats = torch.accelerator.memory_stats
reset_accumulated_memory_stats = torch.accelerator.reset_accumulated_memory_stats
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats
