from foothill._contrib import NpuDropPath
