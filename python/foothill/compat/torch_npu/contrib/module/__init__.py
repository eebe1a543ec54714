from foothill._torch_npu.contrib import DropoutWithByteMask, NpuDropPath
