"""The current accelerator's streams."""

import torch

DEVICE_TYPE: int = torch._C._autograd.DeviceType.PrivateUse1.value

# These take an index or a stream as it is. The public forms check it.
get_stream = torch._C._accelerator_getStream
set_stream = torch._C._accelerator_setStream
synchronize = torch._C._accelerator_synchronizeDevice
