from foothill._torch_npu.ops import operators as _operators

globals().update(_operators.atb_operators())
