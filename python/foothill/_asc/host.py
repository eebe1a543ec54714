"""Tiling on the host: collects what the caller knows, for the search in src/aicore."""

import enum
import warnings

from foothill import _C
from foothill._asc import dtypes
from foothill._asc.arguments import instance, integer, integers
from foothill._asc.enums import CubeFormat, TPosition
from foothill._asc.matmul import MatmulType, TCubeTiling, machine_types


class DataType(enum.Enum):
    DT_FLOAT = dtypes.float32
    DT_FLOAT16 = dtypes.float16
    DT_BF16 = dtypes.bfloat16
    DT_BFLOAT16 = DT_BF16
    DT_INT8 = dtypes.int8
    DT_INT32 = dtypes.int32


class MatrixTraverse(enum.Enum):
    """Which index advances first from one base tile to the next."""

    NOSET = None
    FIRSTM = 0
    FIRSTN = 1


class CoreMemType(enum.Enum):
    """A memory, by a position that lies in it."""

    L0_A = "A2"
    L0_B = "B2"
    L0_C = "CO1"
    L1 = "A1"
    UB = "VECCALC"
    HBM = "GM"


class PlatformAscendC:
    """The chip that FOOTHILL_CHIP names."""

    def get_core_num(self) -> int:
        return self.get_core_num_aiv()

    def get_core_num_aic(self) -> int:
        return _C.current_chip().cube_cores

    def get_core_num_aiv(self) -> int:
        return _C.current_chip().vector_cores

    def get_core_mem_size(self, mem_type: CoreMemType) -> int:
        memory = instance("get_core_mem_size", "mem_type", mem_type, CoreMemType)
        return _C.aicore.capacity(memory.value)


def get_ascendc_platform() -> PlatformAscendC:
    return PlatformAscendC()


def _matrix(
    function: str, pos: TPosition, format: CubeFormat, dtype: DataType, is_trans: bool = False
) -> MatmulType:
    return MatmulType(
        instance(function, "pos", pos, TPosition),
        instance(function, "format", format, CubeFormat),
        instance(function, "dtype", dtype, DataType).value,
        is_trans,
    )


def _fixed(function: str, **sizes: int) -> list[int]:
    """The search takes 0 where the caller writes -1, for a size that it may choose."""
    for argument, size in zip(sizes, integers(function, **sizes), strict=True):
        if size < 1 and size != -1:
            raise ValueError(f"{function}: {argument} must be positive or -1, but got {size}")
    return [max(size, 0) for size in sizes.values()]


class MatmulApiTiling:
    """Tiles a product for one core."""

    def __init__(self, platform: PlatformAscendC | None = None) -> None:
        if platform is not None:
            instance(type(self).__name__, "platform", platform, PlatformAscendC)
        self._types: dict[str, MatmulType] = {}
        self._has_bias = False
        self._shape: list[int] | None = None
        self._whole: list[int] | None = None
        self._cores = 1
        self._single = self._base = [0, 0, 0]
        self._traverse = MatrixTraverse.NOSET
        self._split_k = False
        self.set_buffer_space()

    def set_a_type(
        self, pos: TPosition, format: CubeFormat, dtype: DataType, is_trans: bool = False
    ) -> None:
        self._types["a"] = _matrix("set_a_type", pos, format, dtype, is_trans)

    def set_b_type(
        self, pos: TPosition, format: CubeFormat, dtype: DataType, is_trans: bool = False
    ) -> None:
        self._types["b"] = _matrix("set_b_type", pos, format, dtype, is_trans)

    def set_c_type(self, pos: TPosition, format: CubeFormat, dtype: DataType) -> None:
        self._types["c"] = _matrix("set_c_type", pos, format, dtype)

    def set_bias_type(self, pos: TPosition, format: CubeFormat, dtype: DataType) -> None:
        self._types["bias"] = _matrix("set_bias_type", pos, format, dtype)

    def enable_bias(self, is_bias: bool = True) -> None:
        self._has_bias = bool(is_bias)

    set_bias = enable_bias

    def set_shape(self, m: int, n: int, k: int) -> None:
        self._shape = integers("set_shape", m=m, n=n, k=k)

    def set_org_shape(self, org_m: int, org_n: int, org_ka: int, org_kb: int | None = None) -> None:
        """The sizes of the matrices that hold the product's operands."""
        depth = org_ka if org_kb is None else org_kb
        self._whole = integers(
            "set_org_shape", org_m=org_m, org_n=org_n, org_ka=org_ka, org_kb=depth
        )

    def set_traverse(self, traverse: MatrixTraverse) -> None:
        self._traverse = instance("set_traverse", "traverse", traverse, MatrixTraverse)

    def set_fix_split(self, base_m: int = -1, base_n: int = -1, base_k: int = -1) -> None:
        self._base = _fixed("set_fix_split", base_m=base_m, base_n=base_n, base_k=base_k)

    def set_buffer_space(self, l1_size: int = -1, l0c_size: int = -1, ub_size: int = -1) -> None:
        """The bytes that the product may take. -1 is all there is."""
        name = "set_buffer_space"
        sizes = {"l1_size": l1_size, "l0c_size": l0c_size, "ub_size": ub_size}
        memories = (CoreMemType.L1, CoreMemType.L0_C, CoreMemType.UB)
        space = []
        for (argument, size), memory in zip(sizes.items(), memories, strict=True):
            capacity = _C.aicore.capacity(memory.value)
            if not -1 <= integer(name, argument, size) <= capacity:
                raise ValueError(
                    f"{name}: {argument} must be from -1 to {capacity}, but got {size}"
                )
            space.append(capacity if size == -1 else size)
        self._space = space

    def get_tiling(self, tiling: TCubeTiling) -> int:
        """Fills `tiling` and returns 0, or warns and returns -1 if none fits."""
        name = "get_tiling"
        instance(name, "tiling", tiling, TCubeTiling)
        for matrix in ("a", "b", "c", *(["bias"] if self._has_bias else [])):
            if matrix not in self._types:
                raise RuntimeError(f"{name}: set_{matrix}_type must come first")
        shape = self._shape or self._whole
        if shape is None:
            raise RuntimeError(f"{name}: set_shape or set_org_shape must come first")
        bias = self._types["bias"] if self._has_bias else None
        fields = _C.aicore.search_tiling(
            machine_types(name, self._types["a"], self._types["b"], self._types["c"], bias),
            shape[:3],
            self._whole or [*shape, shape[2]],
            self._cores,
            self._single,
            self._base,
            self._traverse.value,
            self._split_k,
            self._space,
        )
        if fields is None:
            warnings.warn(
                f"{name}: no tiling of {'x'.join(map(str, shape[:3]))} fits {self._cores} cores, "
                "the buffer space and the sizes that were fixed",
                RuntimeWarning,
                stacklevel=2,
            )
            return -1
        for field, value in fields.items():
            setattr(tiling, field, value)
        return 0


class MultiCoreMatmulTiling(MatmulApiTiling):
    """Also shares the product among cores: all the chip's, unless `set_dim` says otherwise."""

    def __init__(self, platform: PlatformAscendC | None = None) -> None:
        super().__init__(platform)
        self._cores = PlatformAscendC().get_core_num()

    def set_dim(self, dim: int) -> None:
        self._cores = integer("set_dim", "dim", dim)

    def set_single_shape(self, single_m: int = -1, single_n: int = -1, single_k: int = -1) -> None:
        self._single = _fixed(
            "set_single_shape", single_m=single_m, single_n=single_n, single_k=single_k
        )

    def enable_multi_core_split_k(self, flag: bool = True) -> None:
        """The kernel must then add its share to C atomically."""
        self._split_k = bool(flag)
