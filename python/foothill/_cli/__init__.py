"""The `foothill` command, and `npu-smi`."""
