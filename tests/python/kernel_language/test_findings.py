"""A faulty kernel for each finding. Its comments mark the lines that the finding must name."""

import contextlib
import inspect
import threading
import warnings

import asc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_helpers import GM, ND, at, drain, launch, queue, scratch

from foothill import _C, _hazards
from foothill._hazards import HazardError, HazardWarning

F32 = asc.float32
SURVIVABLE, FATAL = [], []


def finds(kind, detail, block=0, blocks=1, fatal=False):
    def register(kernel):
        case = pytest.param(kernel, kind, detail, block, blocks, id=kernel.__name__)
        (FATAL if fatal else SURVIVABLE).append(case)
        return kernel

    return register


def signal(event):
    asc.set_flag(event, 0)
    asc.wait_flag(event, 0)


def filled(value=1.0):
    tile = scratch()
    asc.duplicate(tile, value, 64)
    drain()
    return tile


def square_product(x, size, base):
    tiling = asc.adv.TCubeTiling(1, *[size] * 7, base, base, 16)
    product = asc.adv.Matmul(*[asc.adv.MatmulType(GM, ND, F32)] * 3)
    return product, (asc.TPipe(), x, product, tiling)


@finds("out of bounds", "reads elements 224 to 287 of src, which has 256")
def reads_past_an_argument(x):
    asc.data_copy(scratch(), at(x + 224), 64)  # here


@finds("out of bounds", "writes elements 256 to 319 of dst, which has 256", block=4, blocks=6)
def launches_too_many_blocks(x):
    asc.data_copy(at(x + 64 * asc.get_block_idx()), filled(), 64)  # here


@finds("out of bounds", "writes elements -1 to -1 of the tensor")
def writes_before_an_argument(x):
    at(x).set_value(-1, 5.0)  # here


@finds("out of bounds", "reads elements 0 to 63 of src, which has 32")
def reads_past_the_declared_size(x):
    asc.data_copy(scratch(), at(x, 32), 64)  # here


@finds("out of bounds", "writes elements 0 to 64 of dst, which has 64")
def writes_past_a_local_tensor(x):
    asc.duplicate(scratch(), 0, 65)  # here


@finds("out of bounds", "of a, which has 256")
def multiplies_past_a_matrix(x):
    product, registration = square_product(x, 16, 16)
    asc.adv.register_matmul(*registration)
    product.set_tensor_a(at(x + 16))
    product.set_tensor_b(at(x))
    product.iterate()  # here


@finds("out of bounds", "leaves the unified buffer", fatal=True)
def leaves_the_unified_buffer(x):
    asc.duplicate(scratch()[49152:], 0, 8)  # here


@finds("on-chip overflow", "needs 196640 bytes of the unified buffer in all, but Ascend910B3 has")
def overfills_the_unified_buffer(x):
    scratch(asc.property(asc.TOTAL_UB_SIZE) // 4)
    asc.TPipe().init_buffer(asc.TBuf(), 1)  # here


@finds("on-chip overflow", "needs 600000 bytes of L1")
def overfills_l1(x):
    asc.TPipe().init_buffer(asc.TQue(asc.TPosition.A1), 2, 300_000)  # here


@finds("on-chip overflow", "needs 262144 bytes of L0C")
def tiles_too_coarsely(x):
    asc.adv.register_matmul(*square_product(x, 256, 256)[1])  # here


@finds("on-chip overflow", "needs 4294967296 bytes", fatal=True)
def asks_for_gigabytes(x):
    asc.TPipe().init_buffer(asc.TQue(asc.TPosition.VECIN), 2, 2**31)  # here


@finds("misaligned", "needs dst on a 32-byte boundary, but it is at byte 4")
def computes_off_a_boundary(x):
    asc.duplicate(scratch()[1:], 0, 8)  # here


@finds("misaligned", "needs dst on a 32-byte boundary")
def copies_off_a_boundary(x):
    asc.data_copy(scratch()[4:], at(x), 8)  # here


@finds("misaligned", "the last 8 stay behind")
def copies_part_of_a_block(x):
    asc.data_copy(scratch(), at(x), 10)  # here


@finds("misaligned", "multiple of 64, but got 40")
def compares_part_of_a_repeat(x):
    asc.compare_scalar(scratch(32, asc.uint8), filled(), 0, asc.CMPMODE.LT, 40)  # here


@finds("unwritten memory", "reads element 32 of src")
def reads_more_than_it_wrote(x):
    tile = scratch()
    asc.duplicate(tile, 0, 32)
    asc.exp(tile, tile, 64)  # here


@finds("unwritten memory", "reads element 5 of src")
def sums_the_padding(x):
    tile = filled()
    asc.data_copy_pad(tile, at(x), asc.DataCopyExtParams(1, 20))
    drain()
    asc.reduce_sum(scratch(), tile, scratch(), 8)  # here


@finds("unwritten memory", "reads element 0 of src")
def reads_what_the_last_user_left(x):
    tiles = queue(asc.TPosition.VECCALC)
    tile = tiles.alloc_tensor(F32)
    asc.duplicate(tile, 0, 64)
    tiles.free_tensor(tile)
    tile = tiles.alloc_tensor(F32)
    asc.exp(tile, tile, 64)  # here
    tiles.free_tensor(tile)


@finds("missing wait", "may still be writing it. Pass it through a queue, or set and wait for Hard")
def computes_before_the_copy_ends(x):
    tile = scratch()
    asc.data_copy(tile, at(x), 64)  # there
    asc.exp(scratch(), tile, 64)  # here


@finds("missing wait", "HardEvent.MTE2_V")
def waits_for_the_wrong_pipe(x):
    tile = scratch()
    asc.data_copy(tile, at(x), 64)  # there
    signal(asc.HardEvent.MTE3_V)
    asc.pipe_barrier(asc.PipeID.PIPE_V)
    asc.exp(scratch(), tile, 64)  # here


@finds("missing wait", "HardEvent.MTE2_V")
def sets_the_flag_too_early(x):
    tile = scratch()
    asc.set_flag(asc.HardEvent.MTE2_V, 0)
    asc.data_copy(tile, at(x), 64)  # there
    asc.wait_flag(asc.HardEvent.MTE2_V, 0)
    asc.exp(scratch(), tile, 64)  # here


@finds("missing wait", "may still be reading it")
def refills_a_buffer_in_use(x):
    tile, result = scratch(), scratch()
    for _ in range(2):
        asc.data_copy(tile, at(x), 64)  # here
        signal(asc.HardEvent.MTE2_V)
        asc.exp(result, tile, 64)  # there


@finds("missing wait", "HardEvent.V_S")
def reads_a_scalar_too_soon(x):
    tile = scratch()
    asc.duplicate(tile, 1, 64)  # there
    tile.get_value(0)  # here


@finds("missing wait", "HardEvent.MTE3_MTE2")
def reads_back_global_memory_too_soon(x):
    asc.data_copy(at(x), filled(), 64)  # there
    asc.data_copy(scratch(), at(x), 64)  # here


@finds("missing wait", "HardEvent.MTE2_MTE3")
def copies_out_of_an_input_queue(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    asc.data_copy(tile, at(x), 64)  # there
    tiles.en_que(tile)
    asc.data_copy(at(x + 64), tiles.de_que(F32), 64)  # here
    tiles.free_tensor(tile)


@finds("unpaired flag", "sets V_MTE3 flag 2, which nothing waits for")
def never_waits(x):
    asc.set_flag(asc.HardEvent.V_MTE3, 2)  # here


@finds("unpaired flag", "sets MTE2_V flag 0 again")
def sets_a_flag_twice(x):
    asc.set_flag(asc.HardEvent.MTE2_V, 0)  # there
    asc.set_flag(asc.HardEvent.MTE2_V, 0)  # here
    asc.wait_flag(asc.HardEvent.MTE2_V, 0)
    asc.wait_flag(asc.HardEvent.MTE2_V, 0)


@finds("unpaired flag", "has no set_atomic_none")
def leaves_atomics_on(x):
    asc.set_atomic_add()  # here


@finds("queue misuse", "writes dst after free_tensor")
def uses_a_freed_tensor(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    tiles.free_tensor(tile)  # there
    asc.duplicate(tile[8:], 0, 8)  # here


@finds("queue misuse", "and its de_que")
def uses_a_queued_tensor(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    tiles.en_que(tile)  # there
    asc.data_copy(tile, at(x), 64)  # here
    tiles.free_tensor(tiles.de_que(F32))


@finds("queue misuse", "is given a tensor after free_tensor")
def frees_twice(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    tiles.free_tensor(tile)  # there
    tiles.free_tensor(tile)  # here


@finds("queue misuse", "a tensor that this queue did not allocate")
def frees_to_another_queue(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    queue().free_tensor(tile)  # here
    tiles.free_tensor(tile)


@finds("queue misuse", "overfills a queue of depth 1")
def queues_too_many(x):
    tiles = queue(depth=1, buffers=2)
    tiles.en_que(tiles.alloc_tensor(F32))  # there
    tiles.en_que(tiles.alloc_tensor(F32))  # here
    tiles.free_tensor(tiles.de_que(F32))
    tiles.free_tensor(tiles.de_que(F32))


@finds("queue misuse", "has no free_tensor")
def never_frees(x):
    queue().alloc_tensor(F32)  # here


@finds("queue misuse", "has no de_que")
def never_dequeues(x):
    tiles = queue()
    tile = tiles.alloc_tensor(F32)
    tiles.en_que(tile)  # here


@finds("race between blocks", "a different value to element 0 of dst, which block 0", 1, blocks=3)
def forgets_the_block_offset(x):
    asc.data_copy(at(x), filled(asc.get_block_idx()), 64)  # here


@finds("race between blocks", "which block 0 writes", block=1, blocks=2)
def agrees_and_then_differs(x):
    at(x).set_value(0, 1)  # there
    if asc.get_block_idx() == 1:
        at(x).set_value(0, 2)  # here


@finds("race between blocks", "reads element 0 of the tensor, which block 0 writes", 1, blocks=2)
def reads_an_earlier_blocks_result(x):
    if asc.get_block_idx() == 0:
        at(x).set_value(0, 1)  # there
    else:
        at(x).get_value(0)  # here


@finds("race between blocks", "changes element 0 of the tensor, which block 0 reads", 1, blocks=2)
def changes_what_another_block_reads(x):
    at(x).get_value(0)  # there
    if asc.get_block_idx() == 1:
        at(x).set_value(0, 1)  # here


@finds("race between blocks", "accumulates into element 0 of dst, which block 0 over", 1, blocks=2)
def clears_without_a_barrier(x):
    if asc.get_block_idx() == 0:
        asc.data_copy(at(x), filled(0), 64)  # there
    asc.set_atomic_add()
    asc.data_copy(at(x), filled(), 64)  # here
    asc.set_atomic_none()


@finds("deadlock", "waits for MTE2_V flag 1, which is not set", fatal=True)
def waits_for_nothing(x):
    asc.wait_flag(asc.HardEvent.MTE2_V, 1)  # here


@finds("deadlock", "the queue is empty", fatal=True)
def dequeues_nothing(x):
    queue().de_que(F32)  # here


@finds("deadlock", "waits for a free buffer", fatal=True)
def runs_out_of_buffers(x):
    tiles = queue()
    tiles.alloc_tensor(F32)  # there
    tiles.alloc_tensor(F32)  # here


@finds("deadlock", "waits for block 2, which has ended", blocks=4, fatal=True)
def skips_a_barrier(x):
    if asc.get_block_idx() != 2:
        asc.sync_all()  # here


@finds("deadlock", "waits for 41 blocks, but Ascend910B3 runs only 40", blocks=41, fatal=True)
def has_more_blocks_than_cores(x):
    asc.sync_all()  # here


def marked_line(kernel, mark):
    lines, first = inspect.getsourcelines(kernel)
    return next((first + i for i, line in enumerate(lines) if line.endswith(f"# {mark}\n")), None)


def check_message(message, kernel, kind, detail, block):
    assert message.startswith(f"{kind} in kernel {kernel.__name__}, block {block}: ")
    assert detail in message
    for line in filter(None, (marked_line(kernel, "here"), marked_line(kernel, "there"))):
        assert f"test_findings.py:{line}" in message


def launch_between_guards(kernel, blocks=1):
    arena = torch.zeros(3 * 256)
    try:
        launch(kernel, arena[256:512], blocks=blocks)
    finally:
        assert not arena[:256].any() and not arena[512:].any()


@pytest.mark.parametrize(("kernel", "kind", "detail", "block", "blocks"), SURVIVABLE)
def test_a_finding_follows_the_setting(kernel, kind, detail, block, blocks, checks):
    with pytest.raises(HazardError) as raised:
        launch_between_guards(kernel, blocks)
    check_message(str(raised.value), kernel, kind, detail, block)

    checks("warn")
    with pytest.warns(HazardWarning) as warned:
        launch_between_guards(kernel, blocks)
    assert [str(warning.message) for warning in warned] == [str(raised.value)]
    assert (warned[0].filename, warned[0].lineno) == (__file__, marked_line(kernel, "here"))

    checks("off")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        launch_between_guards(kernel, blocks)


@pytest.mark.parametrize("level", ["off", "warn", "strict"])
@pytest.mark.parametrize(("kernel", "kind", "detail", "block", "blocks"), FATAL)
def test_a_fatal_finding_always_raises(kernel, kind, detail, block, blocks, level, checks):
    checks(level)
    threads = threading.active_count()
    with pytest.raises(HazardError) as raised:
        launch_between_guards(kernel, blocks)
    check_message(str(raised.value), kernel, kind, detail, block)
    assert raised.traceback[-1].lineno + 1 == marked_line(kernel, "here")
    assert threading.active_count() == threads


def test_polling_for_a_later_block_ends(checks):
    def kernel(x):
        flags, me = at(x), asc.get_block_idx()
        while me < 2 and flags.get_value(me + 1) == 0:
            pass
        flags.set_value(me, flags.get_value(me + 1) + 1)

    checks("off")
    launch(kernel, flags := torch.zeros(4), blocks=3)
    assert flags.tolist() == [3, 2, 1, 0]


def test_waits_carry_over_from_pipe_to_pipe():
    def kernel(x):
        tile = scratch()
        for _ in range(2):
            asc.data_copy(tile, at(x), 64)
            signal(asc.HardEvent.MTE2_S)
            asc.adds(tile, tile, tile.get_value(0), 64)
            signal(asc.HardEvent.V_MTE3)
            asc.data_copy(at(x), tile, 64)
            signal(asc.HardEvent.MTE3_MTE2)

    launch(kernel, x := torch.ones(64))
    assert x.eq(4).all()


def test_blocks_may_write_the_same_values():
    def kernel(x):
        asc.data_copy(at(x + 32 * asc.get_block_idx()), filled(7), 64)

    launch(kernel, x := torch.zeros(128), blocks=3)
    assert x.eq(7).all()


def test_arguments_that_share_memory_share_its_history():
    def kernel(x, y):
        at(y if asc.get_block_idx() else x + 1).set_value(0, asc.get_block_idx() + 1)

    x = torch.zeros(8, device="npu")
    with pytest.raises(HazardError, match="race between blocks"):
        launch(kernel, x, x[1:], blocks=2)


@settings(max_examples=200)
@given(st.data())
def test_wild_accesses_stay_inside_the_argument(data):
    numbers = st.integers(-8, 300) | st.sampled_from([4095, 65535, 2**31, 2**47, 2**62, -(2**63)])
    a, b, *rest = (data.draw(numbers) for _ in range(6))

    def multiply(x):
        product, registration = square_product(x, 16, 16)
        asc.adv.register_matmul(*registration)
        product.set_org_shape(*rest)
        product.set_single_shape(*rest[1:])
        product.set_tensor_a(at(x + b))
        product.set_tensor_b(at(x))
        product.iterate_all(at(x + a))

    kernels = [
        lambda x: asc.data_copy(at(x + a), filled()[b:], asc.DataCopyParams(*rest)),
        lambda x: asc.data_copy_pad(at(x + a), filled()[b:], asc.DataCopyExtParams(*rest)),
        lambda x: asc.data_copy_pad(scratch()[a:], at(x + b), asc.DataCopyExtParams(*rest)),
        lambda x: asc.duplicate(scratch()[a:], 1, *rest),
        lambda x: asc.whole_reduce_max(scratch()[a:], filled(), b, *rest),
        lambda x: asc.brcb(scratch()[a:], filled(), b),
        lambda x: at(x + a).set_value(b, 1),
        multiply,
    ]
    _C.use_checks(data.draw(st.sampled_from(["off", "warn"])))
    for kernel in kernels:
        with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
            warnings.simplefilter("ignore")
            launch_between_guards(kernel)


@pytest.mark.parametrize(
    ("value", "status", "expected"),
    [(" Strict", 0, "strict"), ("", 0, "warn"), ("loud", 1, "one of off, warn, strict")],
)
def test_the_setting_comes_from_the_environment(run_python, value, status, expected):
    code = """
        import asc
        from foothill import _C
        print(_C.current_checks())
    """
    result = run_python(code, status=status, FOOTHILL_CHECKS=value)
    assert expected in (result.stderr if status else result.stdout)


def test_findings_are_counted_unless_allowed_or_off(checks):
    kernel, kind, _, _, blocks = SURVIVABLE[0].values
    _hazards.clear_findings()
    with _hazards.allow_hazards("kernel"):
        launch_between_guards(kernel, blocks)
    checks("off")
    launch_between_guards(kernel, blocks)
    assert _hazards.findings() == []

    checks("warn")
    with pytest.warns(HazardWarning) as warned:
        for _ in range(3):
            launch_between_guards(kernel, blocks)
    (finding,) = _hazards.findings()
    assert (finding.kind, finding.count, len(warned)) == ("kernel", 3, 1)
    assert (finding.filename, finding.line) == (__file__, marked_line(kernel, "here"))
    assert finding.reason.startswith(kind)
