"""`CompilerConfig` and the flat options."""

import copy
import pickle

import npugraph_ex
import pytest
import torch
import torchair
from blocks import randn
from torch._dynamo.exc import BackendCompilerFailed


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
