"""TPipe hands out on-chip memory to queues and scratch buffers."""

from collections import defaultdict
from typing import Any

from foothill import _C
from foothill._asc.arguments import instance, integer, integers
from foothill._asc.blocks import core
from foothill._asc.dtypes import DataType
from foothill._asc.enums import HardEvent, TPosition
from foothill._asc.integers import Int
from foothill._asc.tensors import LocalTensor, view_of

_EVENT_IDS = 8


class _Reserved:
    _held: Any = None

    def _memory(self, function: str) -> Any:
        if self._held is None:
            raise RuntimeError(
                f"{function}: the {type(self).__name__} has no memory: "
                "call TPipe.init_buffer on it first"
            )
        return self._held


class TQueBind(_Reserved):
    """A queue that is filled as one at `src` is, and drained as one at `dst` is."""

    def __init__(self, src: TPosition, dst: TPosition, depth: int = 1) -> None:
        name = type(self).__name__
        self._src = instance(name, "the position", src, TPosition)
        self._dst = instance(name, "the position", dst, TPosition)
        self._depth = integer(name, "depth", depth)

    def alloc_tensor(self, dtype: DataType) -> LocalTensor:
        name = "alloc_tensor"
        element = instance(name, "dtype", dtype, DataType).name
        return LocalTensor._of(self._memory(name).allocate(core(name), element), dtype)

    def en_que(self, tensor: LocalTensor) -> None:
        name = "en_que"
        self._memory(name).enqueue(core(name), view_of(name, "tensor", tensor, LocalTensor))

    def de_que(self, dtype: DataType) -> LocalTensor:
        name = "de_que"
        element = instance(name, "dtype", dtype, DataType).name
        return LocalTensor._of(self._memory(name).dequeue(core(name), element), dtype)

    def free_tensor(self, tensor: LocalTensor) -> None:
        name = "free_tensor"
        self._memory(name).release(core(name), view_of(name, "tensor", tensor, LocalTensor))

    def get_tensor_count_in_que(self) -> Int:
        return Int(self._memory("get_tensor_count_in_que").queued())

    def has_tensor_in_que(self) -> bool:
        return self._memory("has_tensor_in_que").queued() > 0

    def vacant_in_que(self) -> bool:
        return self._memory("vacant_in_que").queued() < self._depth

    def has_idle_buffer(self) -> bool:
        return self._memory("has_idle_buffer").idle() > 0

    # Where the words of EnQue and DeQue part is not confirmed.
    enque = en_que
    deque = de_que


class TQue(TQueBind):
    def __init__(self, pos: TPosition, depth: int = 1) -> None:
        super().__init__(pos, pos, depth)


class TBuf(_Reserved):
    """Scratch memory. Nothing waits for it."""

    def __init__(self, pos: TPosition = TPosition.VECCALC) -> None:
        self._position = instance("TBuf", "pos", pos, TPosition)

    def get(self, dtype: DataType, len: int | None = None) -> LocalTensor:
        return self._part("get", dtype, 0, len)

    def get_with_offset(self, size: int, buf_offset: int, dtype: DataType) -> LocalTensor:
        """`size` elements, from byte `buf_offset` on."""
        return self._part("get_with_offset", dtype, buf_offset, size)

    def _part(self, name: str, dtype: DataType, offset: int, count: int | None) -> LocalTensor:
        view = self._memory(name).slice(integer(name, "buf_offset", offset), None)
        view = view.reinterpreted(instance(name, "dtype", dtype, DataType).name)
        size = view.size() if count is None else integer(name, "the size", count)
        return LocalTensor._of(view.slice(0, size), dtype)


class TPipe:
    def __init__(self) -> None:
        self._served: list[_Reserved] = []
        self._events: defaultdict[HardEvent, set[int]] = defaultdict(set)

    def init_buffer(
        self, que: TQueBind | TBuf, num: int | None = None, len: int | None = None
    ) -> None:
        """`init_buffer(queue, num, len)` or `init_buffer(buf, len)`, with `len` in bytes."""
        name = "init_buffer"
        if not isinstance(que, TQueBind | TBuf):
            raise TypeError(f"{name}: que must be a TQue or TBuf, but got {type(que).__name__}")
        if que._held is not None:
            raise RuntimeError(f"{name}: the {type(que).__name__} already has its memory")
        if isinstance(que, TQueBind):
            sizes = integers(name, num=num, len=len)
            que._held = _C.aicore.Queue(
                core(name), que._src.name, que._dst.name, que._depth, *sizes
            )
        elif num is not None and len is not None:
            raise TypeError(f"{name}: a TBuf takes only len, but got num too")
        else:
            size = integer(name, "len", len if num is None else num)
            que._held = core(name).reserve_scratch(que._position.name, size)
        self._served.append(que)

    def reset(self) -> None:
        """Waits for every pipe, and takes back all the memory."""
        core("reset").reset_memories()
        for served in self._served:
            served._held = None
        self._served.clear()
        self._events.clear()

    def fetch_event_id(self, event: HardEvent) -> Int:
        """An id that is not allocated, and stays so."""
        taken = self._events[instance("fetch_event_id", "event", event, HardEvent)]
        if len(taken) == _EVENT_IDS:
            raise RuntimeError(f"TPipe: all {_EVENT_IDS} ids of {event} are allocated")
        return Int(min(set(range(_EVENT_IDS)) - taken))

    def alloc_event_id(self, event: HardEvent) -> Int:
        event_id = self.fetch_event_id(event)
        self._events[event].add(event_id)
        return event_id

    def release_event_id(self, event: HardEvent, event_id: int) -> None:
        if event_id not in self._events[event]:
            raise RuntimeError(f"release_event_id: id {event_id} of {event} is not allocated")
        self._events[event].remove(event_id)
