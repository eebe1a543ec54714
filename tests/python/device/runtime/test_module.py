"""torch.npu: devices, streams, events, generators and options."""

import importlib
import threading
import time

import pytest
import torch

npu = torch.npu


def test_the_current_device_belongs_to_a_block_and_a_thread():
    seen = []
    with npu.device("npu:1"):
        assert torch.empty(1, device="npu").device.index == npu.current_device() == 1
        assert torch.accelerator.current_device_index() == 1
        with npu.device_of(torch.empty(1)):
            assert npu.current_device() == 1
        thread = threading.Thread(target=lambda: seen.append(npu.current_device()))
        thread.start()
        thread.join()
    assert seen == [npu.current_device()] == [0]


def test_devices_that_do_not_exist():
    for use in (npu.set_device, npu.get_device_name, torch.ones(1).npu, npu.memory_allocated):
        with pytest.raises(RuntimeError, match=r"npu:2: there are 2 devices \(FOOTHILL_DEVICES"):
            use(2)
    with pytest.raises(ValueError, match="Expected a npu device"):
        npu.set_device("cpu")


def test_settings_choose_the_machine(run_python):
    code = """
        import torch
        p = torch.npu.get_device_properties(2)
        print(torch.accelerator.device_count(), torch.npu.get_soc_version(), p.name, p.total_memory,
              p.cube_core_num, p.uuid == torch.npu.get_device_properties(0).uuid)
        """
    result = run_python(
        code, FOOTHILL_CHIP=" ascend910_9391", FOOTHILL_DEVICES=3, FOOTHILL_MEMORY="1.5 kib"
    )
    assert result.stdout == "3 250 Ascend910_9391 1536 24 False\n"


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("FOOTHILL_CHIP", "910", "Ascend910B1"),
        ("FOOTHILL_DEVICES", "17", "1 to 16"),
        ("FOOTHILL_MEMORY", "lots", "8GiB"),
    ],
)
def test_a_bad_setting_lists_the_good_ones(run_python, name, value, hint):
    errors = run_python("import torch", status=1, **{name: value}).stderr.splitlines()
    assert any(name in line and hint in line and value in line for line in errors)


def test_streams():
    first, second = npu.Stream(), npu.Stream(1, priority=-1)
    assert len({first, second, npu.default_stream(), npu.current_stream()}) == 3
    assert first.npu_stream != second.npu_stream
    with npu.stream(first):
        with npu.stream(second):
            assert (npu.current_stream(), npu.current_device()) == (second, 1)
            second.wait_stream(first)
            x = torch.ones(2, device="npu", requires_grad=True)
            y = (x * 2).npu(0)
            y.record_stream(first)
        assert npu.current_stream() == torch.accelerator.current_stream() == first
        y.sum().backward()
    assert [npu.current_stream(i) for i in (0, 1)] == [npu.default_stream(i) for i in (0, 1)]
    first.synchronize()
    assert first.query()
    assert x.grad.tolist() == [2, 2]


def test_events_measure_real_time():
    start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
    before = time.monotonic()
    start.record()
    time.sleep(0.01)
    assert npu.current_stream().record_event(end) is end
    npu.Stream().wait_event(end)
    end.synchronize()
    assert end.query()
    assert 10 <= start.elapsed_time(end) <= 1000 * (time.monotonic() - before)
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(npu.current_stream().record_event())
    with pytest.raises(RuntimeError, match="must be recorded"):
        start.elapsed_time(npu.Event(enable_timing=True))


def test_each_device_has_its_own_generator():
    cpu_state, state = torch.get_rng_state(), npu.get_rng_state(1)
    first = torch.randn(50, device="npu:0")
    assert not torch.equal(first, torch.randn(50, device="npu:0"))
    assert torch.equal(npu.get_rng_state(1), state)
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.randn(50, device="npu:1").cpu(), first.cpu())
    npu.set_rng_state(state, 0)
    assert torch.equal(torch.randn(50, device="npu:0"), first)
    with torch.random.fork_rng(devices=[0], device_type="npu"):
        forked = torch.randperm(50, device="npu")
    assert torch.equal(torch.randperm(50, device="npu"), forked)


@pytest.mark.parametrize("seed", [0, 1, 2**32 + 1])
def test_draws_are_independent_of_the_cpus_and_of_other_draws(seed):
    def draws(seed):
        torch.manual_seed(seed)
        return [torch.randn(4096, device=device).cpu() for device in ("cpu", "npu", "npu")]

    correlations = torch.stack([*draws(seed), *draws(seed + 2**32)[1:]]).corrcoef()
    assert (correlations - torch.eye(5)).abs().max() < 0.08


def test_explicit_generators():
    generator = torch.Generator("npu").manual_seed(7)
    draws = [torch.rand(9, device="npu", generator=g) for g in (generator.clone_state(), generator)]
    assert torch.equal(*draws)
    with pytest.raises(RuntimeError, match="Expected a 'npu' device type for generator"):
        torch.rand(9, device="npu", generator=torch.Generator())


def test_tensor_types():
    x = npu.HalfTensor([1, 2])
    assert (x.type(), x.device.type, x.tolist()) == ("torch.npu.HalfTensor", "npu", [1, 2])
    assert npu.LongTensor(2, 3).shape == (2, 3)
    assert isinstance(x, npu.HalfTensor)
    assert not isinstance(x.cpu(), npu.HalfTensor)
    assert isinstance(torch.ones(1).type(npu.IntTensor), npu.IntTensor)
    assert isinstance(x.type("torch.npu.FloatTensor"), npu.FloatTensor)


def test_options():
    npu.set_compile_mode(jit_compile=True)
    assert not npu.is_jit_compile_false()
    npu.set_option({"jitCompile": "disable", "ACL_OP_DEBUG_LEVEL": 0})
    assert npu.is_jit_compile_false()
    npu.config.allow_internal_format = False
    assert not hasattr(npu.config, "allow_internal_format")
    assert (npu.matmul.allow_hf32, npu.conv.allow_hf32) == (False, True)
    npu.matmul.allow_tf32 = True
    assert npu.matmul.allow_tf32 is None
    with pytest.raises(TypeError, match="allow_hf32 must be a bool"):
        npu.matmul.allow_hf32 = 1
    with pytest.raises(ValueError, match="ACL_PRECISION_MODE should be in .* but got fast"):
        npu.set_option({"ACL_PRECISION_MODE": "fast"})
    with pytest.raises(RuntimeError, match="invalid npu option name:TURBO"):
        npu.set_option({"TURBO": 1})


def test_a_stopped_device_refuses_work():
    x = torch.ones(2, device="npu:1")
    npu.stop_device(1)
    try:
        with pytest.raises(RuntimeError, match="FORCE STOP"):
            x.add_(1)
        assert torch.ones(2, device="npu:0").sum() == 2
    finally:
        npu.restart_device(1)
    assert x.tolist() == [1, 1]


def test_ranges_appear_in_a_profile():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        range_id = npu.mstx.range_start("outer")
        npu.mstx.mstx_range("inner", domain="mine")(lambda: None)()
        npu.mstx.range_end(range_id)
    assert [event.name for event in profile.events()] == ["outer", "mine: inner"]


def test_submodules_are_imported_once():
    assert importlib.import_module("torch.npu.amp") is npu.amp
    assert importlib.import_module("torch_npu.npu.streams").Stream is npu.Stream


def test_moving_a_module_keeps_its_parameters():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3))
    weight = model[1].weight = model[0].weight
    for device in ("npu:1", "npu:0", "cpu"):
        model.to(device)(torch.tensor([0], device=device)).sum().backward()
        assert model[0].weight is model[1].weight is weight
        assert weight.device == weight.grad.device == torch.device(device)


@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_data_parallel_leaves_a_model_where_it_is(device):
    layer, x = torch.nn.Linear(2, 2, device=device), torch.ones(4, 2, device=device)
    assert torch.equal(torch.nn.DataParallel(layer)(x), layer(x))


def test_lazy_modules_move():
    layer = torch.nn.LazyLinear(2).npu()
    assert layer(torch.ones(3, device="npu")).is_npu


@pytest.mark.parametrize(("visible", "count"), [("3,5,6x,7", 3), ("1,0", 0)])
def test_visible_devices(run_python, visible, count):
    code = f"""
        import os, pytest, torch
        assert torch.npu.device_count() == {count}
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "4"
        assert torch.npu.device_count() == torch.npu.is_available() == {count > 0}
        torch.manual_seed(0)
        torch.npu.set_rng_state_all(torch.npu.get_rng_state_all())
        with pytest.raises(RuntimeError, match="ASCEND_RT_VISIBLE_DEVICES"):
            torch.ones(1, device="{"npu:1" if count else "npu"}")
    """
    run_python(code, ASCEND_RT_VISIBLE_DEVICES=visible)
