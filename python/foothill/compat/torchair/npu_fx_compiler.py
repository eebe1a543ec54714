from foothill._torchair.backend import torchair as _frontend

get_compiler = _frontend.get_compiler
get_npu_backend = _frontend.get_npu_backend
