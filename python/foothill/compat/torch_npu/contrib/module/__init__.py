from foothill._contrib import DropoutWithByteMask, NpuDropPath
