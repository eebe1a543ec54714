"""The legacy tensor types, such as `torch.npu.FloatTensor`."""

from typing import Any

import torch

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
]


class _TensorType(type):
    dtype: torch.dtype
    layout = torch.strided
    is_npu = True
    is_cuda = False
    is_sparse = False

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device="npu").new(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}'>"


def _tensor_type(name: str, dtype: torch.dtype) -> _TensorType:
    # Tensor.type() goes by the class's name, which must therefore be the whole dotted one.
    made = _TensorType(f"torch.npu.{name}Tensor", (), {"dtype": dtype, "__module__": "torch.npu"})
    made.__qualname__ = f"{name}Tensor"
    return made


BFloat16Tensor = _tensor_type("BFloat16", torch.bfloat16)
BoolTensor = _tensor_type("Bool", torch.bool)
ByteTensor = _tensor_type("Byte", torch.uint8)
CharTensor = _tensor_type("Char", torch.int8)
DoubleTensor = _tensor_type("Double", torch.float64)
FloatTensor = _tensor_type("Float", torch.float32)
HalfTensor = _tensor_type("Half", torch.float16)
IntTensor = _tensor_type("Int", torch.int32)
LongTensor = _tensor_type("Long", torch.int64)
ShortTensor = _tensor_type("Short", torch.int16)
