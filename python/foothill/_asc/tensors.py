"""Addresses in global memory, and tensors there and on the chip."""

from typing import Any

from typing_extensions import Self

from foothill._asc.arguments import instance, integer, integers, scalar
from foothill._asc.blocks import core
from foothill._asc.dtypes import DataType
from foothill._asc.enums import TPosition
from foothill._asc.integers import Int

_SHOWN = 8


def _number(value: int | float, dtype: DataType) -> Int | float:
    if isinstance(value, float):
        return value
    return Int(value % 2**64 if dtype is DataType.uint64 else value)


class _Typed:
    """A view of the machine's, and the type of its elements."""

    __slots__ = ("_dtype", "_view")
    _dtype: DataType
    _view: Any

    @classmethod
    def _of(cls, view: Any, dtype: DataType) -> Self:
        self = cls.__new__(cls)
        self._view, self._dtype = view, dtype
        return self

    def _bound(self, function: str, argument: str = "the tensor") -> Any:
        if self._view is None:
            raise RuntimeError(
                f"{function}: {argument} has no memory: call set_global_buffer on it first"
            )
        return self._view

    @property
    def dtype(self) -> DataType:
        self._bound("dtype")
        return self._dtype

    def reinterpret_cast(self, dtype: DataType) -> Self:
        name = instance("reinterpret_cast", "dtype", dtype, DataType).name
        return self._of(self._bound("reinterpret_cast").reinterpreted(name), dtype)

    def _peek(self, count: int) -> list[Int | float]:
        return [_number(value, self._dtype) for value in self._view.peek(count)]

    def __repr__(self) -> str:
        if self._view is None:
            return f"{type(self).__name__}()"
        size = self._view.size()
        values = [*map(str, self._peek(_SHOWN)), *(["..."] if size > _SHOWN else [])]
        return f"{type(self).__name__}({self._dtype.name}[{size}]: {', '.join(values)})"


class GlobalAddress(_Typed):
    """What a kernel gets for a tensor argument. Its arithmetic counts elements."""

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("GlobalAddress: pass a tensor to a kernel to get one")

    def __add__(self, offset: int) -> Self:
        elements = integer("GlobalAddress", "the offset", offset)
        return self._of(self._view.slice(elements, None), self._dtype)

    __radd__ = __add__

    def __sub__(self, offset: int) -> Self:
        return self + -integer("GlobalAddress", "the offset", offset)


class Tensor(_Typed):
    __slots__ = ()
    # Indexing never runs out, so iteration by it would not end.
    __iter__ = None

    def __getitem__(self, index: int | slice) -> Self:
        """`t[i]` and `t[i:]` are the tensor from element i on, and `t[i:j]` also ends at j."""
        name = type(self).__name__
        bounds = index if isinstance(index, slice) else slice(index, None)
        if bounds.step not in (None, 1):
            raise ValueError(f"{name}: a slice must have a step of 1, but got {bounds.step}")
        start = integer(name, "the index", 0 if bounds.start is None else bounds.start)
        count = None if bounds.stop is None else integer(name, "the index", bounds.stop) - start
        return self._of(self._bound(name).slice(start, count), self._dtype)

    def get_size(self) -> Int:
        return Int(self._bound("get_size").size())

    def get_value(self, index: int) -> Any:
        view, at = self._bound("get_value"), integer("get_value", "index", index)
        return _number(core("get_value").get_value(view, at), self._dtype)

    def set_value(self, index: int, value: float) -> None:
        core("set_value").set_value(
            self._bound("set_value"),
            integer("set_value", "index", index),
            scalar("set_value", "value", value),
        )

    def tolist(self) -> list[Int | float]:
        """The values as they stand, unseen by the checker: for debugging."""
        return self._peek(self.get_size())


class GlobalTensor(Tensor):
    __slots__ = ()

    def __init__(self) -> None:
        self._view = None

    def set_global_buffer(self, buffer: GlobalAddress, buffer_size: int | None = None) -> None:
        """Without a size in elements, the tensor ends where the kernel's argument does."""
        name = "set_global_buffer"
        address = instance(name, "buffer", buffer, GlobalAddress)
        size = None if buffer_size is None else integer(name, "buffer_size", buffer_size)
        self._view, self._dtype = address._view.slice(0, size), address._dtype

    def get_phy_addr(self, offset: int = 0) -> GlobalAddress:
        return GlobalAddress._of(self._bound("get_phy_addr"), self._dtype) + offset


class LocalTensor(Tensor):
    __slots__ = ()

    def __init__(self, dtype: DataType, pos: TPosition, addr: int, tile_size: int) -> None:
        """`tile_size` elements at byte `addr`, for kernels that lay out memory without a TPipe."""
        name = "LocalTensor"
        self._dtype = instance(name, "dtype", dtype, DataType)
        address, count = integers(name, addr=addr, tile_size=tile_size)
        size = integer(name, "tile_size", count * dtype.sizeof())
        view = core(name).place(instance(name, "pos", pos, TPosition).name, address, size)
        self._view = view.reinterpreted(dtype.name)

    def get_phy_addr(self) -> Int:
        return Int(self._view.address())


def view_of(function: str, argument: str, tensor: object, kind: type[Tensor] = Tensor) -> Any:
    return instance(function, argument, tensor, kind)._bound(function, argument)
