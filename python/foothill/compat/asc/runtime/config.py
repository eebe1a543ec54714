from foothill._asc.backend import Backend, set_platform
