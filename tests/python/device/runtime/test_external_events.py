"""A stream that waits for an ExternalEvent holds back all that follows on it."""

import threading
import time

import pytest
import torch
import torch_npu
from capturing import captured
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("checks")


class Layers:
    """Multiplies by a factor in each of two layers, as vllm-ascend captures its attention."""

    def __init__(self):
        self.x = torch.ones(4).npu()
        self.side, self.layers = torch.npu.Stream(), []
        self.graph, self.y = captured(lambda: self.layer(self.layer(self.x)))

    def layer(self, x):
        stream, event = torch.npu.current_stream(), torch.npu.ExternalEvent()
        out = torch.empty_like(x)
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        torch.mul(x, 0, out=out)
        self.layers.append((event, torch.npu.graph_task_group_end(stream), x, out))
        return out + 1

    def update(self, factor):
        with torch.npu.stream(self.side):
            for event, handle, x, out in self.layers:
                torch.npu.graph_task_update_begin(self.side, handle)
                torch.mul(x, factor, out=out)
                torch.npu.graph_task_update_end(self.side)
                event.record(self.side)


@pytest.mark.parametrize("replays_first", [True, False])
def test_each_replay_has_its_own_update(replays_first):
    model = Layers()
    for factor in 2, 5, 3:
        steps = [model.graph.replay, lambda: model.update(factor)]  # noqa: B023
        for step in steps if replays_first else reversed(steps):
            step()
        assert model.y[0].item() == (factor + 1) * factor + 1


def test_what_follows_on_the_stream_comes_after():
    model, results = Layers(), []
    torch.manual_seed(0)
    for value in 1, 2:
        model.x.fill_(value)
        model.graph.replay()
        results.append((model.y * 10 + torch.rand(4, device="npu")).to("cpu", non_blocking=True))
    model.x.zero_()
    stream, done = torch.npu.current_stream(), torch.npu.Event()
    done.record()
    model.update(2)
    assert not stream.query()
    assert not done.query()
    model.update(3)
    assert stream.query()
    assert done.query()
    torch.manual_seed(0)
    assert_close(results, [y + torch.rand(4, device="npu").cpu() for y in (70, 220)])
    assert not model.x.any()


def test_a_stream_that_waits_for_a_blocked_one_is_blocked():
    model, other = Layers(), torch.npu.Stream()
    model.graph.replay()
    other.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(other):
        doubled = model.y * 2
    model.update(2)
    other.synchronize()
    assert doubled.tolist() == [14] * 4


def test_held_work_races_with_nothing_that_comes_before_its_event():
    x, event, side = torch.ones(2).npu(), torch.npu.ExternalEvent(), torch.npu.Stream()
    event.wait(side)
    with torch.npu.stream(side):
        x.add_(1)
    x.mul_(5)
    event.record()
    side.synchronize()
    assert x.tolist() == [6, 6]


def test_a_graph_that_is_dropped_still_finishes():
    x, event = torch.zeros(2).npu(), torch.npu.ExternalEvent()
    graph, _ = captured(lambda: (event.wait(), x.add_(1)))
    graph.replay()
    del graph
    event.record(torch.npu.Stream())
    assert x.tolist() == [1, 1]


def test_one_graph_releases_another():
    x, event = torch.ones(2).npu(), torch.npu.ExternalEvent()
    consumer, y = captured(lambda: (event.wait(), x * 2)[1])
    producer, _ = captured(lambda: (x.add_(4), event.record()))
    consumer.replay()
    with torch.npu.stream(torch.npu.Stream()):
        producer.replay()
    assert y.tolist() == [10, 10]


@pytest.mark.parametrize("reads_in_thread", [False, True])
def test_another_thread_may_update_or_read(reads_in_thread):
    model, results = Layers(), []

    def update():
        time.sleep(0.05)
        model.update(2)

    def read():
        results.append((model.y + 1).tolist())

    model.graph.replay()
    thread = threading.Thread(target=read if reads_in_thread else update)
    thread.start()
    update() if reads_in_thread else read()
    thread.join()
    assert results == [[8] * 4]


def test_a_wait_that_can_never_end_is_an_error(run_python):
    # In a process of its own, where no other thread might record the event.
    run_python("""
        import pytest, torch
        x, done = torch.ones(2).npu(), torch.npu.Event()
        waits = [x.cpu, lambda: x.sum().item(), torch.npu.synchronize, torch.ones(2).npu]
        waits += [torch.npu.current_stream().synchronize, done.synchronize]
        for wait in waits:
            event = torch.npu.ExternalEvent()
            event.wait()
            x.add_(1)
            done.record()
            event.record()  # Too late: it is behind the wait.
            with pytest.raises(RuntimeError, match="ExternalEvent, which no thread is left"):
                wait()
            assert x.tolist() == [1, 1]
    """)


def test_an_error_in_held_work_comes_at_the_next_wait():
    x, index, event = torch.ones(2).npu(), torch.tensor([9]).npu(), torch.npu.ExternalEvent()
    event.wait()
    picked = x[index]
    event.record(torch.npu.Stream())
    with pytest.raises(IndexError, match="out of bounds"):
        picked.cpu()
    assert x.tolist() == [1, 1]


def test_one_record_serves_one_wait():
    event = torch.npu.ExternalEvent()
    event.record()
    event.wait()
    with pytest.raises(RuntimeError, match="one record serves one wait"):
        event.wait()


def test_attention_waits_for_the_lengths_of_auto_dispatch():
    query, key = torch.zeros(1, 1, 1, 16).half().npu(), torch.zeros(1, 1, 8, 16).half().npu()
    value = torch.arange(8.0).view(1, 1, 8, 1).expand_as(key).half().contiguous().npu()
    graph, (out, _) = captured(
        lambda: torch_npu.npu_fused_infer_attention_score(
            query, key, value, input_layout="BNSD", actual_seq_lengths_kv=[1]
        ),
        auto_dispatch_capture=True,
    )
    for length in 3, 7:
        graph.replay()
        mean = out.mean()
        graph.update([{"actual_seq_lengths_kv": [length]}])
        assert mean.item() == pytest.approx((length - 1) / 2, abs=0.01)
