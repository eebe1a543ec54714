"""`asc.adv.Matmul`: one core's share of a matrix product."""

from dataclasses import dataclass

from foothill import _C
from foothill._asc.arguments import instance, integer, integers, word
from foothill._asc.blocks import core
from foothill._asc.buffers import TPipe
from foothill._asc.dtypes import DataType
from foothill._asc.enums import CubeFormat, TPosition
from foothill._asc.integers import Int
from foothill._asc.tensors import GlobalAddress, GlobalTensor, Tensor, view_of

_ATOMICS = ("none", "add", "max", "min")
_ZERO = Int(0)


@dataclass(slots=True)
class TCubeTiling:
    """How a product is cut up. src/aicore/tiling.h explains the fields."""

    used_core_num: Int = _ZERO
    m: Int = _ZERO
    n: Int = _ZERO
    k_a: Int = _ZERO
    k_b: Int = _ZERO
    single_core_m: Int = _ZERO
    single_core_n: Int = _ZERO
    single_core_k: Int = _ZERO
    base_m: Int = _ZERO
    base_n: Int = _ZERO
    base_k: Int = _ZERO
    depth_a1: Int = _ZERO
    depth_b1: Int = _ZERO
    step_m: Int = _ZERO
    step_n: Int = _ZERO
    step_k_a: Int = _ZERO
    step_k_b: Int = _ZERO
    is_bias: Int = _ZERO
    iterate_order: Int = _ZERO
    db_l0a: Int = _ZERO
    db_l0b: Int = _ZERO
    db_l0c: Int = _ZERO
    share_l1_size: Int = _ZERO
    share_l0c_size: Int = _ZERO
    share_ub_size: Int = _ZERO

    def __setattr__(self, name: str, value: int) -> None:
        object.__setattr__(self, name, Int(integer("TCubeTiling", name, value)))


@dataclass(frozen=True)
class MatmulType:
    position: TPosition
    format: CubeFormat
    dtype: DataType
    is_trans: bool = False

    def __post_init__(self) -> None:
        instance("MatmulType", "position", self.position, TPosition)
        instance("MatmulType", "format", self.format, CubeFormat)
        instance("MatmulType", "dtype", self.dtype, DataType)


def machine_types(
    function: str, a: object, b: object, c: object, bias: object
) -> "_C._MatmulTypes":
    """The types of a product, as the machine takes them."""
    matrices = [
        instance(function, name, given, MatmulType)
        for name, given in (("a", a), ("b", b), ("c", c))
    ]
    if matrices[2].is_trans:
        raise ValueError(f"{function}: c cannot be transposed, but got is_trans=True")
    first, second, result = [
        (m.dtype.name, m.position is TPosition.GM, m.format is CubeFormat.NZ, bool(m.is_trans))
        for m in matrices
    ]
    added = None if bias is None else instance(function, "bias", bias, MatmulType).dtype.name
    return first, second, result, added


def _atomic(function: str, en_atomic: int) -> str:
    if integer(function, "en_atomic", en_atomic) not in range(len(_ATOMICS)):
        raise ValueError(
            f"{function}: en_atomic must be 0, or 1 to add, 2 for max or 3 for min, "
            f"but got {en_atomic}"
        )
    return _ATOMICS[en_atomic]


class Matmul:
    def __init__(
        self, a: MatmulType, b: MatmulType, c: MatmulType, bias: MatmulType | None = None
    ) -> None:
        self._unit = _C.aicore.Matmul(core("Matmul"), machine_types("Matmul", a, b, c, bias))

    def init(self, tiling: TCubeTiling) -> None:
        self._unit.init(core("init"), instance("init", "tiling", tiling, TCubeTiling))

    def set_org_shape(
        self, org_m: int, org_n: int, org_ka: int, org_kb: int | None = None, org_kc: int = 0
    ) -> None:
        """The sizes of the whole matrices. `org_kc` is the width of C, if that is not `org_n`."""
        name = "set_org_shape"
        depth = org_ka if org_kb is None else org_kb
        sizes = integers(name, org_m=org_m, org_n=org_n, org_ka=org_ka, org_kb=depth, org_kc=org_kc)
        self._unit.set_whole_shape(core(name), *sizes)

    def set_single_shape(self, single_m: int, single_n: int, single_k: int) -> None:
        name = "set_single_shape"
        sizes = integers(name, single_m=single_m, single_n=single_n, single_k=single_k)
        self._unit.set_single_shape(core(name), sizes)

    def set_tail(self, tail_m: int = -1, tail_n: int = -1, tail_k: int = -1) -> None:
        """This core's share, where it is not the tiling's. -1 leaves a size as it is."""
        self.set_single_shape(*integers("set_tail", tail_m=tail_m, tail_n=tail_n, tail_k=tail_k))

    def set_tensor_a(self, tensor: Tensor, transpose: bool = False) -> None:
        name = "set_tensor_a"
        self._unit.set_a(core(name), view_of(name, "tensor", tensor), bool(transpose))

    def set_tensor_b(self, tensor: Tensor, transpose: bool = False) -> None:
        name = "set_tensor_b"
        self._unit.set_b(core(name), view_of(name, "tensor", tensor), bool(transpose))

    def set_bias(self, tensor: Tensor) -> None:
        self._unit.set_bias(core("set_bias"), view_of("set_bias", "tensor", tensor))

    def disable_bias(self) -> None:
        self._unit.set_bias(core("disable_bias"), None)

    def set_quant_vector(self, tensor: GlobalTensor) -> None:
        """One packed word for each column, as npu_trans_quant_param makes them."""
        name = "set_quant_vector"
        self._unit.set_quant_vector(core(name), view_of(name, "tensor", tensor))

    def set_quant_scalar(self, quant_scalar: int) -> None:
        self._unit.set_quant_scalar(word("set_quant_scalar", "quant_scalar", quant_scalar))

    def iterate(self, en_partial_sum: bool = False) -> bool:
        """Computes the next base tile, and returns False when there is none left."""
        return self._unit.iterate(core("iterate"), bool(en_partial_sum))

    def get_tensor_c(
        self, tensor: Tensor, en_atomic: int = 0, en_sequential_write: bool = False
    ) -> None:
        """Writes that tile to its place in C, or densely at the start of `tensor`."""
        name = "get_tensor_c"
        view = view_of(name, "tensor", tensor)
        self._unit.get_c(core(name), view, _atomic(name, en_atomic), bool(en_sequential_write))

    def iterate_all(self, tensor: Tensor, en_atomic: int = 0) -> None:
        name = "iterate_all"
        view = view_of(name, "tensor", tensor)
        self._unit.iterate_all(core(name), view, _atomic(name, en_atomic))

    def end(self) -> None:
        self._unit.end()


def register_matmul(
    pipe: TPipe, workspace: GlobalAddress, matmul: Matmul, tiling: TCubeTiling | None = None
) -> None:
    """A chip's cores exchange messages in `workspace`. Here it is left untouched."""
    name = "register_matmul"
    instance(name, "pipe", pipe, TPipe)
    instance(name, "workspace", workspace, GlobalAddress)
    instance(name, "matmul", matmul, Matmul)
    if tiling is not None:
        matmul.init(instance(name, "tiling", tiling, TCubeTiling))
