"""Pickles pass between Foothill and a chip, so they hold upstream's paths and attributes."""

import dataclasses
import inspect
import io
import pickle

import npugraph_ex
import pytest
import torch
import torch_npu
import torchair
from mindiesd.utils import ParametersInvalid
from torch_npu import optim, profiler
from torch_npu.contrib.function import dropout_with_byte_mask
from torch_npu.contrib.module import DropoutWithByteMask, NpuDropPath


def parameters():
    return [torch.ones(3).npu().requires_grad_()]


def enabled_drop_path():
    NpuDropPath.enable_droppath_ensemble(layer := NpuDropPath(0.5))
    return layer


PATHS = {
    "torch_npu.contrib.module.drop_path NpuDropPath": enabled_drop_path,
    "torch_npu.contrib.module.npu_modules DropoutWithByteMask": DropoutWithByteMask,
    "torch_npu.contrib.function.npu_functional dropout_with_byte_mask": lambda: (
        dropout_with_byte_mask
    ),
    "torch_npu.npu._format Format": lambda: torch_npu.Format.FRACTAL_NZ,
    "torch_npu.npu.amp.grad_scaler GradScaler": torch.npu.amp.GradScaler,
    "torch_npu.npu.amp.autocast_mode autocast": lambda: torch.npu.amp.autocast,
    "torch_npu.npu.npu_config _CubeMathType": lambda: torch.npu.CubeMathType.USE_HF32,
    "torch_npu.npu.utils current_stream": lambda: torch.npu.current_stream,
    "torch_npu.optim.npu_fused_rmsprop_tf NpuFusedRMSpropTF": lambda: optim.NpuFusedRMSpropTF(
        parameters()
    ),
    "torch_npu._C._profiler ProfilerActivity": lambda: profiler.ProfilerActivity.NPU,
    "torch_npu.profiler.experimental_config _ExperimentalConfig": profiler._ExperimentalConfig,
    "torch_npu.profiler.scheduler Schedule": lambda: profiler.schedule(1, 2, 3),
    "torchair.configs.debug_config _AclGraphDebugConfig": torchair.CompilerConfig,
    "npugraph_ex.configs.compiler_config CompilerConfig": npugraph_ex.CompilerConfig,
    "mindiesd.utils.exception ParametersInvalid": lambda: ParametersInvalid("why"),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_pickle_names_upstreams_path(path):
    value = PATHS[path]()
    data = pickle.dumps(value, protocol=2)
    assert path.replace(" ", "\n").encode() in data and b"foothill" not in data
    assert type(pickle.loads(data)) is type(value)


@pytest.mark.parametrize("module", [torch.npu, optim, profiler], ids=lambda m: m.__name__)
def test_every_public_definition_is_found_at_its_path(module):
    for name, value in vars(module).items():
        if not name.startswith("_") and (inspect.isclass(value) or inspect.isfunction(value)):
            data = pickle.dumps(value)
            assert pickle.loads(data) is value
            assert b"foothill" not in data


def test_pickling_needs_no_import_of_torch_npu(run_python):
    run_python("""
        import pickle, torch
        assert pickle.loads(pickle.dumps(torch.npu.amp.GradScaler(4.0))).get_scale() == 4
    """)


class Plain:
    """Like upstream's classes, it leaves its state to pickle."""


class Chip(pickle.Unpickler):
    def find_class(self, module, name):
        is_ours = module.startswith(("torch_npu", "torchair"))
        return Plain if is_ours else super().find_class(module, name)


def on_a_chip(value):
    return Chip(io.BytesIO(pickle.dumps(value))).load()


def test_a_chip_gets_the_attributes_that_its_classes_read():
    config = torchair.CompilerConfig()
    config.debug.aclgraph.clone_input = False
    assert vars(on_a_chip(config).debug.aclgraph) == {"clone_input": False}
    settings = on_a_chip(profiler._ExperimentalConfig(profiler.ProfilerLevel.Level1))
    assert type(settings._profiler_level) is str and settings._export_type == ["text"]
    lamb = on_a_chip(optim.NpuFusedLamb(parameters(), adam=True))
    assert lamb.adam and lamb.global_grad_norm == 1 and not lamb.is_params_grads_combined
    x = torch.ones(2)
    assert pickle.loads(pickle.dumps(enabled_drop_path())).eval()(x) is x


@dataclasses.dataclass
class Foreign:
    """An object of one of upstream's classes."""

    path: str
    state: object


class ForeignPickler(pickle._Pickler):
    def save(self, value, save_persistent_id=True):
        if not isinstance(value, Foreign):
            return super().save(value, save_persistent_id)
        module, _, name = value.path.rpartition(".")
        self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
        self.save(value.state)
        self.write(pickle.BUILD)


def from_a_chip(path, state):
    ForeignPickler(file := io.BytesIO(), protocol=2).dump(Foreign(path, state))
    return pickle.loads(file.getvalue())


def test_a_chips_compiler_config():
    def option(value, default):
        state = {"_value": value, "_OptionValue__default": default}
        return Foreign("torchair.configs._option_base.OptionValue", state)

    dump = {"type": option("py", None), "_path": option("/dumps", None), "_fixed_attrs": ["type"]}
    debug = {"graph_dump": Foreign("torchair.configs.debug_config._Dump", dump)}
    state = {
        "debug": Foreign("torchair.configs.debug_config._DebugConfig", debug),
        "npugraphex_config": Foreign("torchair.configs.npugraphex_config._NpuGraphExConfig", {}),
        "mode": option("reduce-overhead", "max-autotune"),
        "newer": option(1, 1),
    }
    path, expected = "torchair.configs.compiler_config.CompilerConfig", torchair.CompilerConfig()
    expected.mode, expected.debug.graph_dump.type = "reduce-overhead", "py"
    expected.debug.graph_dump.path = "/dumps"
    assert from_a_chip(path, state) == expected
    with pytest.raises(ValueError, match="no option newer"):
        from_a_chip(path, state | {"newer": option(2, 1)})


def test_a_chips_profiler_settings():
    activity = from_a_chip("torch_npu._C._profiler.ProfilerActivity", 2)
    assert activity == profiler.ProfilerActivity.NPU
    counts = {"wait": 1, "active": 1, "warmup": 1, "repeat": 0, "skip_first": 0}
    schedule = from_a_chip("torch_npu.profiler.scheduler.Schedule", counts)
    assert [schedule(step).name for step in range(3)] == ["NONE", "WARMUP", "RECORD_AND_SAVE"]
    path = "torch_npu.profiler.experimental_config._ExperimentalConfig"
    assert from_a_chip(path, {"_l2_cache": True})._not_collected() == ["l2_cache"]


@pytest.mark.filterwarnings("ignore:.*pickle lacks adam")
@pytest.mark.parametrize("kind", [optim.NpuFusedBertAdam, optim.NpuFusedLamb, optim.NpuFusedSGD])
def test_a_chips_optimiser(kind):
    ours = kind(parameters(), lr=0.5)
    theirs = from_a_chip(
        f"{kind.__module__}.{kind.__name__}", torch.optim.Optimizer.__getstate__(ours)
    )
    stepped = []
    for optimiser in ours, theirs:
        (param,) = optimiser.param_groups[0]["params"]
        param.grad = torch.ones_like(param)
        optimiser.step()
        stepped.append(param.tolist())
    assert stepped[0] == stepped[1] != [1, 1, 1]
