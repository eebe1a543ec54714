"""The kernel language's names. docs/kernel-language.md says which of them are confirmed."""

from foothill import _startup

_startup.require(__name__)

from foothill._asc.buffers import TBuf, TPipe, TQue, TQueBind
from foothill._asc.copies import (
    DataCopyExtParams,
    DataCopyPadExtParams,
    DataCopyPadParams,
    DataCopyParams,
    data_copy,
    data_copy_pad,
    set_atomic_add,
    set_atomic_max,
    set_atomic_min,
    set_atomic_none,
)
from foothill._asc.dtypes import (
    DataType,
    bfloat16,
    float16,
    float32,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from foothill._asc.enums import (
    CMPMODE,
    SELMODE,
    CubeFormat,
    HardEvent,
    PipeID,
    ReduceOrder,
    RoundMode,
    TPosition,
)
from foothill._asc.integers import ceildiv, range
from foothill._asc.launch import (
    TOTAL_L0A_SIZE,
    TOTAL_L0B_SIZE,
    TOTAL_L0C_SIZE,
    TOTAL_L1_SIZE,
    TOTAL_UB_SIZE,
    get_block_idx,
    get_block_num,
    jit,
    property,
)
from foothill._asc.operands import BinaryRepeatParams, BrcbRepeatParams, UnaryRepeatParams
from foothill._asc.reductions import (
    block_reduce_max,
    block_reduce_min,
    block_reduce_sum,
    pair_reduce_sum,
    reduce_max,
    reduce_min,
    reduce_sum,
    whole_reduce_max,
    whole_reduce_min,
    whole_reduce_sum,
)
from foothill._asc.sync import pipe_barrier, set_flag, sync_all, wait_flag
from foothill._asc.tensors import GlobalAddress, GlobalTensor, LocalTensor
from foothill._asc.vector import (
    abs,
    add,
    add_relu,
    adds,
    axpy,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    brcb,
    cast,
    compare,
    compare_scalar,
    copy,
    create_vec_index,
    div,
    duplicate,
    exp,
    fused_mul_add,
    leaky_relu,
    ln,
    max,
    maxs,
    min,
    mins,
    mul,
    mul_add_dst,
    muls,
    reciprocal,
    relu,
    rsqrt,
    select,
    shift_left,
    shift_right,
    sqrt,
    sub,
    sub_relu,
)

from . import adv, lib, runtime
