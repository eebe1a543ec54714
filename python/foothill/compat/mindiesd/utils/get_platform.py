from foothill._mindiesd.platform import NPUDevice, get_npu_device, is_a5_device
