"""Each private name of PyTorch's that foothill/_torch uses still means what we take it to."""

import importlib
import os
import pkgutil

import pytest
import torch
import torch_npu
from releases import needs
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from foothill import _torch
from foothill._torch import (
    accelerator,
    aot_autograd,
    autograd,
    cpu_kernels,
    dispatcher,
    dynamo,
    fake_results,
    frames,
    fx,
    grad_scaler,
    inductor,
    private_use,
    profiler,
    release,
)
from foothill._torch.flop_counter import CountingMode

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


@pytest.mark.parametrize("name", [each.name for each in pkgutil.iter_modules(_torch.__path__)])
def test_what_a_module_imports_exists(name):
    assert importlib.import_module(f"foothill._torch.{name}").__doc__


@pytest.mark.parametrize("kind", [grad_scaler.OneFlagScaler, profiler.Profile])
def test_overridden_methods_exist_with_our_parameters(kind):
    def parameters(function):
        return function.__code__.co_varnames[: function.__code__.co_argcount]

    ours = {n: f for n, f in vars(kind).items() if callable(f) and n != "_handler_failed"}
    assert ours
    for name, method in ours.items():
        assert parameters(method) == parameters(getattr(kind.__base__, name)), name


def test_the_device():
    assert private_use.owner() == "npu"
    stream = torch.Stream(0, 1, accelerator.DEVICE_TYPE)
    assert stream.device == torch.device("npu:1")
    other = torch.npu.Stream(0)
    assert release.native_handle(other) != release.native_handle(stream)
    with torch.npu.stream(other):
        assert accelerator.get_stream(0).stream_id == other.stream_id


def test_sequence_numbers():
    x, seen = torch.ones(1, requires_grad=True), []
    number = autograd.next_sequence_number()
    y = x * 2
    y.grad_fn.register_hook(lambda *_: seen.append(autograd.running_sequence_number()))
    y.backward()
    assert seen == [number] and autograd.running_sequence_number() is None


def test_operators():
    assert dispatcher.schema_of(aten.add_.Tensor).is_mutable
    assert dispatcher.operator_names("npu").count("npu_format_cast") == 1
    assert dispatcher.is_dispatched(aten.add.Tensor) and not dispatcher.is_dispatched(aten.add.int)
    assert dispatcher.is_decomposed(aten.linear.default)
    assert not dispatcher.is_decomposed(aten.mm.default)
    assert dispatcher.call_composite_kernel(aten.clone.default, torch.ones(1)).item() == 1
    traced = make_fx(lambda x: x.t().reshape(-1).half())(torch.ones(2, 3))
    assert {dispatcher.TO_COPY, dispatcher.UNSAFE_VIEW} <= {n.target for n in traced.graph.nodes}


@pytest.mark.parametrize("key", ["PrivateUse1", "NPU", "CompositeExplicitAutograd", "CPU"])
def test_python_kernels_are_listed(key):
    with torch.library._scoped_library("listed", "DEF") as library:
        library.define("op.overload(Tensor x) -> Tensor")
        library.impl("op.overload", torch.clone, key)
        found = dispatcher.has_python_kernel("listed::op.overload", key in ("PrivateUse1", "NPU"))
    assert found == (key != "CPU")


def test_tensors_without_memory():
    plain, zero = torch.zeros(1), torch._efficientzerotensor(1)
    assert dispatcher.is_zero_tensor(zero) and not dispatcher.is_zero_tensor(plain)
    assert dispatcher.is_dispatched_in_python(FakeTensorMode().from_tensor(plain))
    assert not dispatcher.is_dispatched_in_python(plain)


def test_the_operators_and_files_that_we_name_exist():
    assert [name for name in fake_results._RULES if not hasattr(aten, name)] == []
    assert all(os.path.isfile(frames.TORCH_FOLDER + name) for name in frames.REPLACED_FILES)
    assert torch.fx.symbolic_trace(lambda x: x).forward.__code__.co_filename.startswith(
        frames.FX_FILE
    )


@needs("2.12", "an operator for each wait of a stream")
def test_the_waits_that_we_name_exist():
    assert [name for name in fx._STREAM_WAITS if not hasattr(torch.ops.streams, name)] == []


def test_every_kind_of_wait_is_found_in_dynamos_graph():
    nodes, stream, event = [], torch.npu.Stream(), torch.npu.Event()

    @torch.compile(backend=lambda graph, _: nodes.extend(graph.graph.nodes) or graph)
    def function(x):
        x.record_stream(stream)
        stream.wait_stream(torch.npu.current_stream())
        stream.wait_event(event)
        stream.synchronize()
        event.synchronize()
        torch.npu.synchronize()
        return x.cos()

    function(torch.ones(1).npu())
    assert {release.stream_operator(node) for node in nodes} - {None} == fx._STREAM_WAITS


def test_the_stack_of_a_traced_call():
    stacks = []

    def kernel(x):
        if frames.is_tracing():
            stacks.append([frame.name for frame in frames.traced_stack()])
        return x.clone()

    def caller(x):
        return torch.ops.traced.op(x)

    with torch.library._scoped_library("traced", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", kernel, "CompositeImplicitAutograd")
        torch.compile(caller, backend="aot_eager")(torch.ones(1))
    assert stacks[0] == ["caller"] and stacks[-1] == [] and not frames.is_tracing()


def test_what_is_never_compiled():
    hidden = frames.never_compiled(lambda x: (x + 1, torch.compiler.is_compiling()))
    outer = torch.compile(lambda x: (hidden(x)[1], torch.compiler.is_compiling()), backend="eager")
    assert outer(torch.ones(1))[0] is False


def test_functions_compiled_apart_do_not_share_a_limit():
    def function(x):
        return x + 1

    for size in range(torch._dynamo.config.recompile_limit + 2):
        compiled = release.compile_apart(function, "eager", dynamic=False, fullgraph=True)
        assert compiled(torch.zeros(size + 1)).sum() == size + 1
    layer = torch.nn.ReLU()
    assert dynamo.uncompiled(torch.compile(layer, backend="eager")) is layer


def test_a_marker_stays_in_a_graph():
    graph = torch.fx.Graph()
    graph.call_function(marker := lambda: None)
    fx.keep_in_graphs(marker)
    assert not graph.eliminate_dead_code()


def test_streams_in_dynamos_graph():
    nodes, stream = [], torch.npu.Stream()

    @torch.compile(backend=lambda graph, _: nodes.extend(graph.graph.nodes) or graph)
    def function(x):
        with torch.npu.stream(stream):
            x = x.sin()
        torch.npu.current_stream().wait_stream(stream)
        return x.cos()

    function(torch.ones(1).npu())
    release.number_streams(nodes[0].graph.owning_module)
    streams = {node.target: release.stream_index(node) for node in nodes}
    assert fx.example_value(next(node for node in nodes if node.target == "sin")).shape == (1,)
    assert streams["sin"] and not streams["cos"]
    assert [fx.is_stream_call(node) for node in nodes if fx.is_stream_wait(node)] == [True]


def test_a_refusal_on_fake_tensors_is_not_logged(caplog):
    x = FakeTensorMode().from_tensor(torch.ones(2, 3))
    with fx.tracing_like(x), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._subclasses.fake_tensor.log, "propagate", True)
        assert torch.ones(1).fake_mode is x.fake_mode
        with pytest.raises(RuntimeError):
            aten.mm.default(x, x)
        assert torch._subclasses.fake_tensor.log.disabled
    assert not caplog.records


@pytest.mark.parametrize("by_base", [False, True])
def test_aot_autograd_and_the_copies_of_a_custom_operator(by_base):
    seen = []

    def forward(module, inputs):
        (call,) = filter(aot_autograd.writes_copies, module.graph.nodes)
        ((key, argument),) = aot_autograd.copied_arguments(call).items()
        assert argument.target is aten.mul.Tensor and len(aot_autograd.static_inputs()) == 1
        aot_autograd.spare_copy(call, key)
        module.recompile()
        return module

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((1,), 3.0), requires_grad=False)

        def forward(self, x):
            torch.ops.written.increment(x := x * self.weight)
            return x

    backend = aot_autograd.make_backend(forward, None, {}, keeps_input_mutations=True)
    with (
        torch.library._scoped_library("written", "DEF") as library,
        torch._inductor.config.patch(enable_auto_functionalized_v2=by_base),
    ):
        library.define("increment(Tensor(a!) x) -> ()")
        library.impl("increment", lambda x: seen.append(x.add_(1)), "CPU")
        compiled = torch.compile(Layer(), backend=backend, fullgraph=True)
        assert compiled(torch.ones(1)).item() == 4
        with torch.profiler.profile() as profile:
            compiled(torch.ones(1))
    assert len(seen) == 2 and "aten::clone" not in {event.name for event in profile.events()}


def test_a_pattern_is_not_decomposed():
    patterns, x = inductor.PatternMatcherPass(), torch.ones(2)
    silu = torch.nn.functional.silu
    release.register_replacement(
        lambda x: silu(x), lambda x: x.neg(), [x], inductor.fwd_only, patterns
    )
    traced = make_fx(lambda x: silu(x), tracing_mode="fake")(x)
    (node,) = traced.graph.find_nodes(op="call_function", target=aten.silu.default)
    assert not fx.is_erased(node) and patterns.apply(traced) == 1 and fx.is_erased(node)


def test_fused_optimisers_apply_the_scale():
    weights = [torch.ones(1, requires_grad=True)]
    assert grad_scaler.applies_scale_itself(torch.optim.SGD(weights, fused=True))
    assert not grad_scaler.applies_scale_itself(torch.optim.SGD(weights))


def test_a_profile_has_stacks_and_tells_of_its_handlers_error():
    errors = []
    with torch_npu.profiler.profile(with_stack=True, on_trace_ready=lambda _: 1 / 0) as profile:
        profile._handler_failed = errors.append
        torch.ones(1).sin()
    assert any(event.stack for event in profile.events())
    assert [type(error) for error in errors] == [ZeroDivisionError]


def test_flops_of_attention():
    x = torch.ones(1, 2, 4, 8).npu()
    with CountingMode() as mode:
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
    assert mode.recorded == 2 * (2 * 2 * 4 * 4 * 8)


def test_the_cpus_quantised_matmuls():
    x, weight = torch.ones(32, 32), torch.ones(32, 32, dtype=torch.int8)
    packed = cpu_kernels.pack_int4_weight(weight.int() + 8, 1)
    scales_and_zeros = torch.tensor([1.0, 0.0]).repeat(1, 32, 1)
    assert cpu_kernels.int_mm(weight, weight).eq(32).all()
    assert cpu_kernels.int8_weight_mm(x, weight, torch.ones(32)).eq(32).all()
    assert cpu_kernels.int4_weight_mm(x, packed, 32, scales_and_zeros).eq(32).all()
