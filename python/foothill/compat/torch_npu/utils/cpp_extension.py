from foothill._torch_npu.utils.chip_only import NpuExtension
