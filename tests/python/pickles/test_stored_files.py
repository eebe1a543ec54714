"""What each release saved still opens. The scripts in stored/ made the files."""

import importlib
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch_npu
from torch import _weights_only_unpickler
from torch_npu import profiler
from torch_npu.contrib.function import dropout_with_byte_mask
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath

import foothill
from foothill._pickles import migration

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("stored/*/state.pt"))


assert FOLDERS


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def check_second_step(model, optimiser, scaler):
    """The weights began at 1, and have had one step of 0.125 with a gradient of 1."""
    weight = model[0].weight
    weight.grad = torch.zeros_like(weight)
    scaler.scale(-weight.sum()).backward()
    scaler.step(optimiser)
    scaler.update()
    assert scaler.get_scale() == 8
    # The mean is now -0.01 / 0.19. Without the saved moments it would be -1.
    torch.testing.assert_close(weight.detach().cpu(), torch.full((2, 4), 0.875 + 0.125 / 19))


def test_tensors_and_state_dicts(folder):
    saved, values = torch.load(folder / "state.pt"), torch.arange(35.0).view(5, 7).half()
    torch.testing.assert_close(saved["nz"], values.to("npu:1"))
    torch.testing.assert_close(saved["view"], values.t()[3:].to("npu:1"))
    model = torch.nn.Sequential(torch.nn.Linear(4, 2, bias=False)).npu()
    training = model, torch_npu.optim.NpuFusedAdamW(model.parameters()), torch.npu.amp.GradScaler()
    for each, state in zip(training, saved["states"], strict=True):
        each.load_state_dict(state)
    check_second_step(*training)


def test_objects(folder):
    saved = torch.load(folder / "objects.pt", weights_only=False)
    layer = saved["training"][0][1]
    assert isinstance(layer, NpuDropPath) and layer.drop_prob == 0.25 and saved["lamb"].adam
    torch.save(saved["training"], again := io.BytesIO())
    assert b"foothill" not in again.getvalue()
    check_second_step(*saved["training"])
    nested, flat = saved["configs"]
    assert nested.debug.aclgraph.static_capture_size_limit.raw == flat.capture_limit.raw == 7
    assert saved["activities"] == [profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU]
    assert saved["experimental"] == profiler._ExperimentalConfig("Level1", l2_cache=True)
    assert saved["quantized"].dequantize().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6] * 4
    invalid, hazard = saved["errors"]
    assert str(invalid).endswith("invalid. why") and isinstance(hazard, foothill.HazardError)
    assert [member.name for member in saved["enums"]] == ["USE_HF32", "A3"]
    functions = dropout_with_byte_mask, torch.npu.synchronize, torch_npu.get_npu_format
    assert saved["functions"] == functions
    assert saved["autocast"] is torch.npu.amp.autocast


def test_classes_that_the_program_marks_as_safe(folder):
    with torch.serialization.safe_globals([torch_npu.Format, DropoutWithByteMask, set]):
        form, layer = torch.load(folder / "safe.pt")
    assert form is torch_npu.Format.ND and layer.p == 0.25


def test_every_class_and_function_is_found_by_its_stored_path(folder):
    rows = [line.split() for line in (folder / "paths.txt").read_text().splitlines()]
    assert rows
    for module, name, public_module, public_name in rows:
        public = getattr(importlib.import_module(public_module), public_name)
        data = pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP
        with torch.serialization.safe_globals([public]):
            safely = _weights_only_unpickler.load(io.BytesIO(data))
        assert safely is pickle.loads(data), (module, name)
        assert safely is public or safely.__wrapped__ is public, (module, name)


def test_only_what_is_marked_is_safe(folder):
    with (
        pytest.raises(pickle.UnpicklingError, match="foothill._contrib.DropoutWithByteMask"),
        torch.serialization.safe_globals([torch_npu.Format, set]),
    ):
        torch.load(folder / "safe.pt")


def test_optimisers_take_the_step_that_the_release_took(folder):
    optimisers = pickle.loads((folder / "plain.pkl").read_bytes())["optimisers"]
    assert len(optimisers) == 9
    for name, (data, expected) in optimisers.items():
        optimiser = pickle.loads(data)
        (param,) = optimiser.param_groups[0]["params"]
        param.grad = torch.tensor([[-1.0, 0.5], [1.0, 0.125]]).npu()
        optimiser.step()
        assert type(optimiser) is getattr(torch_npu.optim, name)
        torch.testing.assert_close(param.detach().cpu(), torch.tensor(expected))


def test_plain_pickle_needs_no_import_first(folder, run_python):
    run_python(f"""
        import pickle, sys
        with open({str(folder / "plain.pkl")!r}, "rb") as file:
            saved = pickle.load(file)
        import asc, torch, torch_npu
        assert saved["backend"].keywords["compiler_config"].mode.raw == "reduce-overhead"
        assert saved["properties"].name == "Ascend910B3" and saved["options"].group_id == "seven"
        assert saved["counter"].get_flops() == [0, 0]
        assert isinstance(saved["missing"], NotImplementedError)
        assert saved["enums"] == ["ACL_AICORE_L2_CACHE", "db", asc.float16, asc.TPosition.VECIN]
        assert torch.ones(2).npu().sum().item() == 2
    """)


def test_the_table_names_only_modules_that_exist():
    for former in migration.MOVED:
        assert importlib.import_module(f"foothill.{former}")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("foothill._optim.never")
