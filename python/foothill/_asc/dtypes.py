"""The types that tensors hold."""

import enum

from foothill._asc.integers import Int


class DataType(enum.Enum):
    int8 = "int8"
    uint8 = "uint8"
    int16 = "int16"
    uint16 = "uint16"
    int32 = "int32"
    uint32 = "uint32"
    int64 = "int64"
    uint64 = "uint64"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"

    def sizeof(self) -> Int:
        return Int(int(self.name.lstrip("abfilnotu")) // 8)

    def __repr__(self) -> str:
        return f"asc.{self.name}"

    __str__ = __repr__


int8, uint8 = DataType.int8, DataType.uint8
int16, uint16 = DataType.int16, DataType.uint16
int32, uint32 = DataType.int32, DataType.uint32
int64, uint64 = DataType.int64, DataType.uint64
half = float16 = DataType.float16
bfloat16, float32 = DataType.bfloat16, DataType.float32
