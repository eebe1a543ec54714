from foothill._chip_only import NpuExtension
