"""The ways into the compiler, its options, and what its passes must leave as it was."""

import copy
import csv
import logging
import pickle

import npugraph_ex
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_npu
import torchair
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchair.patterns import pattern_pass_manager

from foothill._torchair.passes import patterns

aten = torch.ops.aten


def randn(*shape):
    return torch.randn(*shape).npu()


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.rand(16))
        self.linear = torch.nn.Linear(16, 16)
        self.norm = torch.nn.BatchNorm1d(16)

    def forward(self, x):
        y = self.linear(torch_npu.npu_rms_norm(x, self.gamma)[0])
        return F.dropout(self.norm(F.gelu(y)), 0.25, self.training)


@pytest.mark.parametrize("backend", ["npu", "npugraph_ex", "npugraphs", "inductor"])
def test_backend_names(backend):
    model, x = Block().npu().eval(), randn(4, 16)
    with torch.inference_mode():
        assert_close(torch.compile(model, backend=backend, fullgraph=True)(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_matches_eager(dynamic):
    eager = Block().npu()
    twin = copy.deepcopy(eager)
    batches = [randn(rows, 16) for rows in (4, 7 if dynamic else 4)]
    for model in (eager, torch.compile(twin, fullgraph=True, dynamic=dynamic)):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in batches:
            model(x).square().mean().backward()
            optimizer.step()
    assert_close(twin.state_dict(), eager.state_dict())


def test_a_transformer_layer_under_autocast():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).npu()
    x = randn(2, 5, 32).requires_grad_()

    def function(x):
        with torch.npu.amp.autocast(dtype=torch.bfloat16):
            return layer(x)

    results = [f(x) for f in (torch.compile(function, fullgraph=True), function)]
    gradients = [torch.autograd.grad(y[..., 0].sum(), x) for y in results]
    assert_close(*results, rtol=0, atol=0.03)
    assert_close(*gradients, rtol=0, atol=0.03)


def test_a_bare_compile_leaves_cpu_graphs_to_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda gm, *_, **__: seen.append(gm) or gm
    )
    torch.compile(lambda x: x.npu() + 1, fullgraph=True)(torch.ones(2))
    assert not seen
    torch.compile(lambda x: x + 1)(torch.ones(2))
    assert len(seen) == 1


def test_the_device_module_does_not_break_a_graph():
    side = torch.npu.Stream()

    def function(x):
        if not (torch.npu.is_available() and x.is_npu):
            return None
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + torch.ones(2, device=f"npu:{torch.npu.current_device()}")
        torch.npu.current_stream().wait_stream(side)
        torch.npu.synchronize()
        return y * 2

    x = randn(2)
    assert_close(torch.compile(function, backend="npugraph_ex", fullgraph=True)(x), (x + 1) * 2)


def test_a_change_of_device_compiles_again():
    compiled = torch.compile(lambda x: x + torch.npu.current_device(), fullgraph=True)
    assert compiled(torch.zeros(1).npu(0)) == 0
    with torch.npu.device(1):
        assert compiled(torch.zeros(1).npu(0)) == 1


def test_streams_events_and_devices_can_be_made_in_a_graph():
    def function(x):
        side, done = torch.npu.Stream(), torch.npu.Event()
        with torch.npu.stream(side):
            y = x + 1
            done.record(side)
        done.wait()
        y.record_stream(torch.npu.current_stream())
        with torch.npu.device(1):
            return y * 2, torch.ones(1, device="npu")

    x = randn(2).requires_grad_()
    results = torch.compile(function, fullgraph=True)(x)
    assert_close(results, function(x))
    assert torch.autograd.grad(results[0].sum(), x)[0].tolist() == [2, 2]
    assert torch.npu.current_device() == 0


def test_checkpointing_replays_dropout():
    def function(x):
        return checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False)

    x, results = torch.randn(64, device="npu:1", requires_grad=True), []
    for call in (torch.compile(function, fullgraph=True), function):
        torch.manual_seed(1)
        y = call(x)
        results.append((y, torch.autograd.grad(y.sum(), x), torch.rand_like(x)))
    assert_close(*results)


def test_importing_torch_imports_no_compiler_and_upstream_paths_work(run_python):
    run_python("""
        import sys, torch, torch_npu
        assert not {"torch._dynamo", "torchair", "foothill._torchair.backend"} & set(sys.modules)
        x = torch.ones(2).npu()
        assert torch.compile(lambda x: x + 1, backend="npu")(x).tolist() == [2, 2]

        import torchair, npugraph_ex
        from torch_npu.dynamo.torchair.configs.compiler_config import CompilerConfig
        from torch.npu.npugraph_ex.inference import cache_compile
        assert CompilerConfig is torchair.CompilerConfig and torch_npu.dynamo.torchair is torchair
        assert cache_compile == npugraph_ex.inference.cache_compile
        assert torch.npu.npugraph_ex.register_replacement == torchair.register_replacement
    """)


def test_options_read_as_upstreams_do():
    config = torchair.CompilerConfig()
    assert config == torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    assert config != torchair.CompilerConfig()
    assert config.experimental_config.frozen_parameter.value == "1"
    assert not config.debug.run_eagerly
    assert config.mode.value == "max-autotune"
    assert config.debug.aclgraph.static_capture_size_limit.value == "64"
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("path", "value", "error", "message"),
    [
        ("mood", 1, ValueError, "no option mood"),
        ("debug.aclgraph.clone", True, ValueError, "no option clone"),
        ("mode", "fast", ValueError, "'fast' not in optional list"),
        ("debug", True, ValueError, "group of options"),
        ("debug.aclgraph.static_capture_size_limit", 0, ValueError, "at least 1, but got 0"),
        ("post_grad_custom_pre_pass", 3, TypeError, "Callable or None"),
        ("dump_config.dump_path", "no/such/folder", FileNotFoundError, "dump_config.dump_path"),
        ("dump_config.dump_step", "first", ValueError, "a string like"),
        ("export.export_mode", True, NotImplementedError, "export.export_mode"),
    ],
)
def test_bad_options(path, value, error, message):
    *groups, name = path.split(".")
    group = torchair.CompilerConfig()
    for part in groups:
        group = getattr(group, part)
    with pytest.raises(error, match=message):
        setattr(group, name, value)


@pytest.mark.parametrize("package", [torchair, npugraph_ex])
def test_flat_options_apply_to_one_compilation(package):
    seen, config = [], package.CompilerConfig()
    backend = package.get_npu_backend(compiler_config=config)
    options = {
        "post_grad_custom_post_pass": lambda module, *_: seen.append(module.code),
        "remove_noop_ops": False,
        "clone_input": False,
    }
    torch.compile(lambda x: x.view(2) + 1, backend=backend, options=options)(randn(2))
    assert "reshape" in seen[0]
    assert config == package.CompilerConfig()
    with pytest.raises(BackendCompilerFailed, match="Invalid option 'fast'"):
        torch.compile(lambda x: x + 2, backend=backend, options={"fast": True})(randn(2))


def test_custom_passes_run_in_order_and_their_edits_count(compiler):
    def negate(module, example_inputs, config):
        assert config is compiler.config
        assert example_inputs[0].shape == (6,)
        assert module.graph.find_nodes(op="call_function", target=aten.view.default)
        module.graph.find_nodes(op="call_function", target=aten.sin.default)[
            0
        ].target = aten.neg.default

    compiler.config.post_grad_custom_pre_pass = negate
    x = randn(6)
    assert_close(compiler(lambda x: x.sin().view(2, 3))(x), -x.view(2, 3))
    assert compiler.operators() == ["neg", "reshape"]


def test_custom_decompositions(compiler):
    x, table = randn(3), {aten.silu.default: lambda x: x * x.sigmoid()}
    assert_close(compiler(lambda x: F.silu(x), custom_decompositions=table)(x), F.silu(x))
    assert compiler.operators() == ["sigmoid", "mul"]


@pytest.mark.parametrize("inner", [torchair.get_compiler(), torch.npu.npugraph_ex.compile_fx])
def test_a_backend_of_ones_own(inner):
    backend = aot_autograd(fw_compiler=lambda gm, inputs: make_boxed_func(inner(gm, inputs)))
    x = randn(3)
    assert_close(torch.compile(lambda x: x.cos(), backend=backend)(x), x.cos())


def test_register_replacement(compiler, monkeypatch):
    monkeypatch.setattr(
        patterns.pattern_manager(), "pass_dict", type(patterns._MANAGER)().pass_dict
    )

    def search(x1, x2, gamma):
        total = x1 + x2
        return torch_npu.npu_rms_norm(total, gamma)[0].transpose(0, 1), total

    def replace(x1, x2, gamma):
        y, _, total = torch_npu.npu_add_rms_norm(x1, x2, gamma)
        return y.transpose(0, 1), total

    def split_over_streams(x1, x2, gamma):
        with torchair.scope.npu_stream_switch("side"):
            total = x1 + x2
        return torch_npu.npu_rms_norm(total, gamma)[0].transpose(0, 1), total

    torchair.register_replacement(
        search,
        replace,
        (randn(2, 4), randn(2, 4), randn(4)),
        extra_check=lambda match: match.kwargs["gamma"].meta["val"].numel() > 4,
    )
    for function, width, fuses in [
        (search, 8, True),
        (search, 3, False),
        (split_over_streams, 8, False),
    ]:
        inputs = randn(5, width), randn(5, width), randn(width)
        assert_close(compiler(function)(*inputs), function(*inputs))
        assert ("npu_add_rms_norm" in compiler.operators()) == fuses
    assert pattern_pass_manager._pattern_manager() is patterns.pattern_manager()


def test_needless_copies_go_and_outputs_stay_apart(compiler):
    def function(x):
        y = x.sin()
        return y, y.clone(), x.clone(), F.dropout(x.cos(), training=False).clone() + 1

    x = randn(4)
    results = compiler(function)(x)
    assert_close(results, function(x))
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5
    assert compiler.operators().count("clone") == 2


def write_token(cache, token, at):
    cache.index_copy_(1, at, token)
    cache[0, 3:5] = 7
    return cache.sum(1)


def read_the_old_value(cache, token, at):
    new = cache.index_copy(1, at, token)
    change = new - cache
    cache.copy_(new)
    return change


def shift(cache, token, at):
    cache[1:] = cache[:-1].clone()
    cache.add_(cache[:1].clone())
    return cache * 1


def add_own_row(cache, token, at):
    cache.copy_(cache + cache[:1])
    return token * 1


def swap(cache, token, at):
    old = token.clone()
    token.copy_(cache[:, :1])
    cache[:, :1] = old
    return at + 1


@pytest.mark.parametrize("function", [write_token, read_the_old_value, shift, add_own_row, swap])
def test_writes_to_inputs(compiler, function):
    inputs = randn(3, 6, 4), randn(3, 1, 4), torch.tensor([2]).npu()
    twins = copy.deepcopy(inputs)
    assert_close(compiler(function)(*twins), function(*inputs))
    assert_close(twins, inputs)
    if function is write_token:
        assert "index_copy_" in compiler.operators()
        assert "select_scatter" not in compiler.operators()


def test_scopes_label_their_nodes_and_waits_yield_their_tensor(compiler):
    event = torchair.ops.npu_create_tagged_event("labels")

    def function(x):
        first = x.sin()
        torchair.ops.npu_tagged_event_record(event)
        with torchair.scope.npu_stream_switch("outer"):
            torchair.ops.npu_tagged_event_wait(event)
            torchair.ops.wait([first, torchair.ops.record()])
            with torchair.scope.npu_stream_switch("inner"):
                y = torchair.scope.npu_wait_tensor(x, first).cos()
            with torchair.scope.super_kernel("k"), torch.npu.npugraph_ex.scope.limit_core_num(1, 2):
                y = y.tanh()
        return y + first

    x = randn(3)
    assert_close(compiler(function)(x), x.cos().tanh() + x.sin())
    labels = {node.name: node.meta["stream_label"] for node in compiler.graphs[0].nodes}
    assert [labels[name] for name in ("sin", "cos", "tanh", "add")] == [
        None,
        "inner",
        "outer",
        None,
    ]
    with pytest.raises(NotImplementedError, match="npu_wait_tensor"):
        function(x)
    with pytest.raises(ValueError, match="already in use"):
        torchair.ops.npu_create_tagged_event("labels")


def test_training_through_scopes(compiler):
    def function(x):
        with torchair.scope.npu_stream_switch("side"):
            return torchair.scope.npu_wait_tensor(x.sin(), x * 2).sum()

    x = randn(3).requires_grad_()
    compiler(function)(x).backward()
    assert_close(x.grad, x.cos())


def test_an_unpaired_scope_is_refused(compiler):
    def function(x):
        torch.ops.air.scope_enter(["_user_stream_label"], ["side"])
        return x + 1

    with pytest.raises(BackendCompilerFailed, match="must be called in pairs"):
        compiler(function)(randn(2))


def test_npu_print_prints_at_every_run(compiler, capsys):
    def function(x):
        torchair.ops.npu_print("x:", x + 1, 2.5, summarize_size=1)
        return x * 2

    compiled = compiler(function)
    for start in (0, 10):
        compiled(torch.arange(start, start + 4.0).npu())
    assert capsys.readouterr().out == "x: [1 ... 4] 2.5\nx: [11 ... 14] 2.5\n"


def test_cache_compile(tmp_path):
    model = Block().npu().eval()
    cached = torchair.inference.cache_compile(model.forward, cache_dir=str(tmp_path))
    for rows in (3, 5):
        x = randn(rows, 16)
        assert_close(cached(x), model(x))
    assert not list(tmp_path.iterdir())
    with pytest.raises(RuntimeError, match="only the forward pass"):
        cached(x).sum().backward()


def test_cache_compile_serves_more_modules_than_dynamos_limit():
    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * 2

    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            assert torchair.inference.cache_compile(Scaled().forward)(torch.ones(1).npu()) == 2


def test_cache_compile_refusals():
    cache_compile, method = torchair.inference.cache_compile, Block().forward
    with pytest.raises(ValueError, match="Only method"):
        cache_compile(lambda x: x)
    with pytest.raises(ValueError, match="Only torch.nn.Module method"):
        cache_compile(logging.getLogger().info)
    config = torchair.CompilerConfig()
    config.mode = "reduce-overhead"
    with pytest.raises(ValueError, match="different"):
        cache_compile(method, config=config, backend=torchair.get_npu_backend())
    with pytest.raises(TypeError, match=r"backend must come from get_npu_backend.*'npu'"):
        cache_compile(method, backend="npu")
    with pytest.raises(ValueError, match="stores nothing"):
        torchair.inference.readable_cache("compiled_module")


def test_gears(compiler):
    compiled, x = compiler(lambda x: x + 1, dynamic=None), randn(2, 3)
    torchair.inference.set_dim_gears(x, {0: [2, 4]})
    for tensor in (x, randn(4, 3)):
        assert_close(compiled(tensor), tensor + 1)
    assert len(compiler.graphs) == 1
    x = randn(5, 3)
    torchair.inference.set_dim_gears(x, {0: [2, 4]})
    with pytest.raises(BackendCompilerFailed, match="index 5 .* not within the range"):
        compiled(x)


def test_debugging_files(compiler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    debug = compiler.config.debug
    debug.graph_dump.type, debug.graph_dump.path = "py", "graphs"
    debug.fx_summary.type = "csv"
    debug.data_dump.type = "npy"
    debug.data_dump.filter = lambda node: node if node.name == "cos" else None
    x = randn(3)
    compiler(lambda x: x.sin().cos().sin())(x)
    assert ["aten.cos" in path.read_text() for path in tmp_path.glob("graphs/*.py")] == [True] * 2
    (summary,) = tmp_path.glob("summary_*.csv")
    assert ["aten.sin.default", "2"] in csv.reader(summary.read_text().splitlines())
    (output,) = tmp_path.glob("graph_*/0/*OUTPUT*")
    assert_close(torch.from_numpy(np.load(output)), x.sin().cos().cpu())


def test_dump_config_chooses_steps_sides_and_operators(compiler, tmp_path):
    def function(x):
        with torchair.scope.data_dump():
            x = x.sin()
        return x.cos()

    dump = compiler.config.dump_config
    dump.enable_dump, dump.dump_path, dump.dump_step, dump.dump_mode = (
        True,
        tmp_path,
        "1-2",
        "input",
    )
    compiled = compiler(function)
    for _ in range(4):
        compiled(randn(2).bfloat16())
    assert sorted(f"{path.parent.name}/{path.name}" for path in tmp_path.rglob("*.npy")) == [
        "1/sin-aten.sin.default.INPUT.0.npy",
        "2/sin-aten.sin.default.INPUT.0.npy",
    ]


def test_logger(caplog):
    assert torchair.logger is logging.getLogger("torchair")
    with caplog.at_level(logging.WARNING, "torchair"):
        for _ in range(2):
            torchair.logger.warning_once("once")
        torchair.logger.event("step %d", 3)
    assert [(r.levelname, r.message) for r in caplog.records] == [
        ("WARNING", "once"),
        ("EVENT", "step 3"),
    ]


def test_use_internal_format_weight():
    model = Block()
    with pytest.raises(RuntimeError, match="Cpu weight"):
        torchair.use_internal_format_weight(model)
    torchair.use_internal_format_weight(model.npu())
    assert torch_npu.get_npu_format(model.linear.weight) == torch_npu.Format.FRACTAL_NZ


def test_a_joint_graph_gives_the_gradients_with_the_loss():
    config = torchair.CompilerConfig()
    config.experimental_config.aot_config_enable_joint_graph = True
    layer, x = torch.nn.Linear(3, 1, bias=False).npu(), torch.tensor([[1.0, 2, 3]]).npu()
    backend = torchair.get_npu_backend(compiler_config=config)
    train = torch.compile(lambda x: layer(x).sum(), backend=backend)
    for _ in range(2):
        assert not train(x).requires_grad
        assert layer.weight.grad.tolist() == [[1, 2, 3]]
