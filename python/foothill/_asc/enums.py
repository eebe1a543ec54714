"""The language's enumerations. The machine knows their members by name."""

from enum import Enum

TPosition = Enum("TPosition", "GM A1 A2 B1 B2 C1 CO1 CO2 VECIN VECOUT VECCALC TSCM")
CubeFormat = Enum("CubeFormat", "ND NZ")
PipeID = Enum("PipeID", "PIPE_S PIPE_V PIPE_M PIPE_MTE1 PIPE_MTE2 PIPE_MTE3 PIPE_FIX PIPE_ALL")
# The pipe that sets the flag, then the one that waits for it.
HardEvent = Enum(
    "HardEvent",
    "MTE2_MTE1 MTE1_MTE2 MTE1_M M_MTE1 MTE2_V V_MTE2 MTE3_V V_MTE3 M_V V_M V_V MTE3_MTE1 MTE1_MTE3 "
    "MTE1_V V_MTE1 MTE2_M M_MTE2 M_FIX FIX_M MTE3_MTE2 MTE2_MTE3 S_V V_S S_MTE2 MTE2_S S_MTE3 "
    "MTE3_S MTE2_FIX FIX_MTE2 FIX_S M_S FIX_MTE3",
)
RoundMode = Enum(
    "RoundMode", "CAST_NONE CAST_RINT CAST_FLOOR CAST_CEIL CAST_ROUND CAST_TRUNC CAST_ODD"
)
CMPMODE = Enum("CMPMODE", "LT GT EQ LE GE NE")
SELMODE = Enum("SELMODE", "VSEL_CMPMASK_SPR VSEL_TENSOR_SCALAR_MODE VSEL_TENSOR_TENSOR_MODE")
ReduceOrder = Enum(
    "ReduceOrder", "ORDER_VALUE_INDEX ORDER_INDEX_VALUE ORDER_ONLY_VALUE ORDER_ONLY_INDEX"
)
