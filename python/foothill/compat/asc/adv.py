from foothill._asc.matmul import Matmul, MatmulType, TCubeTiling, register_matmul
from foothill._asc.vector import erf, gelu, sigmoid, silu, tanh
