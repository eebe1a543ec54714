"""A kernel is called a deadlock only if it can never end."""

import itertools
import sys
import threading

import asc
import pytest
import torch
from kernel_helpers import at, drain, launch, queue, scratch

from foothill import HazardError
from foothill._asc import blocks

READS = 20_000
EVENT = asc.HardEvent.MTE2_V


@pytest.fixture(autouse=True)
def _no_patience(checks, monkeypatch):
    """Polling is a race, and other tests may have left threads behind."""
    checks("off")
    monkeypatch.setattr(blocks, "_PATIENCE", 0)


def in_nested_for_loops(table):
    for _ in [0] * (READS // 200):
        for _ in [0] * 200:
            table.get_value(0)


def with_a_counter(table):
    done = 0
    while done < READS:
        inner = 0
        while inner < 2:
            inner += int(table.get_value(0))
        done += inner


def with_a_counter_on_the_chip(table):
    counter = scratch(8, asc.int32)
    counter.set_value(0, 0)
    while counter.get_value(0) < READS // 2:
        counter.set_value(0, counter.get_value(0) + int(table.get_value(0)))


def with_a_counter_in_a_helper(table):
    state = {"left": READS}

    def goes_on():
        state["left"] -= table.get_value(0)
        return state["left"] > 0

    while goes_on():
        pass


def with_an_iterator(table):
    turns = itertools.repeat(True, READS)
    while next(turns, False):
        table.get_value(0)


def through_an_endless_generator(table):
    def values():
        while True:
            yield table.get_value(0)

    assert sum(itertools.islice(values(), READS)) == READS


def until_it_gives_up(table):
    spins = 0
    while table.get_value(0) == 1:
        spins += 1
        if spins == READS:
            break


@pytest.mark.parametrize(
    "read",
    [
        in_nested_for_loops,
        with_a_counter,
        with_a_counter_on_the_chip,
        with_a_counter_in_a_helper,
        with_an_iterator,
        through_an_endless_generator,
        until_it_gives_up,
    ],
)
def test_reading_the_same_memory_often_is_no_deadlock(read):
    def kernel(table, out):
        read(at(table))
        at(out).set_value(0, 7)

    tracer = sys.gettrace()
    launch(kernel, torch.ones(8), out := torch.zeros(1))
    assert out.item() == 7 and sys.gettrace() is tracer


def test_a_block_may_poll_while_another_works_and_writes_nothing():
    def kernel(x):
        flags = at(x)
        if asc.get_block_idx() == 1:
            with_a_counter(flags[1:])
            flags.set_value(0, 5)
        while flags.get_value(0) == 0:
            pass

    launch(kernel, x := torch.tensor([0.0, 1.0]), blocks=3)
    assert x.tolist() == [5, 1]


def test_a_block_may_poll_between_barriers():
    def kernel(x):
        flags = at(x)
        if asc.get_block_idx() == 0:
            while sum(flags.get_value(0) for _ in range(100)) == 0:
                asc.sync_all()
                asc.sync_all()
            return
        for turn in range(100):
            asc.sync_all()
            flags.set_value(0, int(turn == 99))
            asc.sync_all()

    launch(kernel, x := torch.zeros(1), blocks=2)
    assert x.item() == 1


def test_a_block_that_writes_while_it_polls_lets_the_others_run():
    def kernel(x):
        flags = at(x)
        while asc.get_block_idx() == 0 and flags.get_value(0) == 0:
            flags.set_value(1, flags.get_value(1) + 1)
        flags.set_value(0, 1)

    launch(kernel, x := torch.zeros(2), blocks=2)
    assert x[0] == 1 and x[1] > 0


def test_another_thread_may_end_the_polling(monkeypatch):
    monkeypatch.setattr(blocks, "_PATIENCE", 600)
    x, is_stuck = torch.zeros(2).npu(), threading.Event()

    def kernel(x):
        flags, watch = at(x), blocks.current_block("test").watch
        watch.is_stuck = lambda own=watch.is_stuck: own() and (is_stuck.set() or True)
        while flags.get_value(0) == 0:
            pass
        flags.set_value(1, 2)

    writer = threading.Thread(target=lambda: is_stuck.wait(60) and x[:1].fill_(1))
    writer.start()
    launch(kernel, x)
    writer.join()
    assert x.tolist() == [1, 2]


def counting_its_spins(flags):
    spins = 0
    while flags.get_value(0) == 0:
        spins += 1


def for_several_flags(flags):
    while True:
        arrived = 0
        for i in range(8):
            arrived += flags.get_value(i)
        if arrived == 8:
            return


def through_a_queue(flags):
    tiles = queue(buffers=2)
    while True:
        asc.data_copy(tile := tiles.alloc_tensor(asc.float32), flags, 8)
        drain()
        if tile.get_value(0) != 0:
            return
        tiles.free_tensor(tile)


def writing_what_is_there(flags):
    while not any(flags.get_value(i) for i in range(2)):
        flags.set_value(3, 0)


@pytest.mark.parametrize(
    "poll", [counting_its_spins, for_several_flags, through_a_queue, writing_what_is_there]
)
def test_polling_in_vain_is_a_deadlock(poll):
    tracer = sys.gettrace()
    with pytest.raises(HazardError, match="deadlock .* polls global memory"):
        launch(lambda x: poll(at(x)), torch.zeros(8), blocks=2)
    assert sys.gettrace() is tracer


def test_a_wait_may_be_issued_before_its_flag_is_set(checks):
    def kernel(x):
        tile = scratch()
        asc.wait_flag(EVENT, 0)
        asc.data_copy(tile, at(x), 64)
        asc.set_flag(EVENT, 0)
        asc.muls(tile, tile, 3, 64)
        drain()
        asc.data_copy(at(x), tile, 64)

    checks("strict")
    launch(kernel, x := torch.ones(64))
    assert x.eq(3).all()


@pytest.mark.parametrize(
    ("is_set", "message"),
    [(True, "muls at .* has to wait for this flag"), (False, "deadlock .* which is not set")],
)
def test_an_instruction_behind_such_a_wait_never_gives_a_wrong_result(is_set, message, checks):
    def kernel(x):
        tile = scratch()
        asc.wait_flag(EVENT, 0)
        asc.muls(tile, tile, 3, 64)
        asc.data_copy(tile, at(x), 64)
        if is_set:
            asc.set_flag(EVENT, 0)

    checks("strict")
    with pytest.raises(RuntimeError, match=message):
        launch(kernel, torch.ones(64))
