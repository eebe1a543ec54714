"""What a kernel writes reaches its arguments, and whatever reads them next."""

import dataclasses

import asc
import pytest
import torch
import torch_npu
from kernel_helpers import at, launch

from foothill import HazardError


def nz(*shape, value=0.0):
    return torch_npu.npu_format_cast(torch.full(shape, value).half().npu(), 29)


@asc.jit
def add_to_first(x, amount):
    at(x).set_value(0, at(x).get_value(0) + amount)


def test_an_nz_tensor_that_is_passed_twice_is_one_memory():
    def kernel(x, y):
        at(x).set_value(0, 1)
        at(y).set_value(16, at(y).get_value(0) + 1)

    matrix = nz(20, 40)
    launch(kernel, matrix, matrix.detach())
    assert matrix.cpu()[:2, 0].tolist() == [1, 2] and matrix.cpu().sum() == 3
    with pytest.raises(NotImplementedError, match="must agree on its matrices"):
        launch(kernel, matrix, matrix.view(40, 20))


def test_a_write_may_reach_from_one_argument_into_another(checks):
    checks("off")
    whole = torch.zeros(12).npu()
    launch(lambda x, y: [at(x).set_value(i, 1) for i in range(12)] and None, whole[:4], whole[8:])
    assert whole.tolist() == [1] * 4 + [0] * 4 + [1] * 4


@pytest.mark.parametrize("make", [lambda: nz(16, 16), lambda: torch.zeros(16, 16).npu()])
def test_writes_last_after_an_error_and_in_any_mode(make):
    def kernel(x):
        add_to_first(x, 3)
        raise KeyError

    with torch.inference_mode():
        inferred = make()
    for tensor in (make(), inferred, torch.nn.Parameter(make())):
        with pytest.raises(KeyError):
            launch(kernel, tensor)
        assert tensor.cpu()[0, 0] == 3


def test_a_product_sees_what_a_kernel_wrote_to_its_weight():
    x = torch.ones(32, 64).half().npu()
    for weight in (nz(64, 64, value=1.0), torch.ones(64, 64).half().npu()):
        for turn in range(3):
            assert (x @ weight)[0, 0].item() == 64 + 2 * turn
            add_to_first[1](weight, 2)


def test_a_lazy_clone_is_written_alone():
    original = torch.zeros(1)
    add_to_first[1](clone := torch._lazy_clone(original), 1)
    assert (original.item(), clone.item()) == (0, 1)


def test_refuses_tensors_whose_values_are_not_in_their_memory():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args):
            raise NotImplementedError

    freed = torch.zeros(4).npu()
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x needs 16 bytes, but its storage has been resized"):
        add_to_first[1](freed, 1)
    with pytest.raises(ValueError, match="x must hold its values in its memory"):
        add_to_first[1](torch._neg_view(torch.zeros(4).npu()), 1)
    with pytest.raises(TypeError, match="x must have memory of its own, but got a Wrapper"):
        add_to_first[1](torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), 1)


def test_a_launch_keeps_no_tensor_alive():
    before = torch.npu.memory_allocated()
    add_to_first[1](nz(16, 16), 1)
    assert torch.npu.memory_allocated() == before


@pytest.mark.parametrize("as_number", [False, True])
def test_a_launch_runs_on_its_stream(as_number):
    x, side = torch.zeros(1).npu(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    add_to_first[1, side.npu_stream if as_number else side](x, 1)
    with pytest.raises(HazardError, match="add_to_first: a tensor written on stream"):
        add_to_first[1](x, 1)
    torch.npu.current_stream().wait_stream(side)
    assert (x + 1).item() == 2


def test_a_graph_replays_a_launch_with_the_arguments_of_its_capture():
    @dataclasses.dataclass
    class Plan:
        x: torch.Tensor
        amount: int

    x, matrix, graph = torch.zeros(1).npu(), nz(16, 16), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        plan = Plan(x * 2, 3)
        launch(lambda plan: add_to_first(plan.x, plan.amount), plan)
        add_to_first[1, torch.npu.current_stream()](matrix, 1)
        result = plan.x + 1
        plan.x, plan.amount = None, 100
    assert matrix.cpu()[0, 0] == 0
    for turn in (1, 2):
        x.fill_(turn)
        graph.replay()
        assert (result.item(), matrix.cpu()[0, 0].item()) == (2 * turn + 4, turn)


def test_a_launch_waits_behind_an_external_event():
    x, out = torch.ones(1).npu(), torch.zeros(1).npu()
    side, event = torch.npu.Stream(), torch.npu.ExternalEvent()
    torch.npu.synchronize()
    event.wait(side)
    asc.jit(lambda x, out: at(out).set_value(0, at(x).get_value(0)))[1, side](x, out)
    x *= 5
    event.record(torch.npu.current_stream())
    torch.npu.synchronize()
    assert out.item() == 5


def test_a_compiled_function_keeps_a_kernels_write():
    def function(x):
        y = x * 2
        add_to_first[1](y, 1)
        return y * 3

    assert torch.compile(function, backend="npu")(torch.ones(2).npu()).tolist() == [9, 6]
