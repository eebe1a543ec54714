from foothill._mindiesd.get_platform import NPUDevice, get_npu_device, is_a5_device
