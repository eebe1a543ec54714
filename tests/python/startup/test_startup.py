import importlib.metadata
import importlib.util
import re
import sys
import types

import pytest
import torch

from foothill import _build, _startup

IS_DORMANT = """
    import importlib.util, sys, torch
    assert not hasattr(torch, "npu") and "foothill._C" not in sys.modules
    assert torch.accelerator.current_accelerator() is None or torch.version.cuda
    assert importlib.util.find_spec("torch_npu") is None
    try:
        import torch_npu
    except ImportError as error:
        print(error)
"""


def install_distribution(folder, name, entry_point):
    metadata = folder / f"{name}-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\n{name} = {entry_point}\n")


@pytest.fixture
def real_torch_npu(tmp_path):
    folder = tmp_path / "site"
    install_distribution(folder, "torch_npu", "torch_npu:_autoload")
    (folder / "torch_npu").mkdir()
    (folder / "torch_npu/__init__.py").write_text("REAL = True\ndef _autoload(): pass\n")
    return folder


def test_both_probes_for_torch_npu_succeed():
    release = torch.__version__.partition("+")[0]
    assert importlib.util.find_spec("torch_npu")
    assert importlib.metadata.version("torch_npu") == release
    assert importlib.metadata.version("torch-npu") == release
    assert f"torch=={release}" in importlib.metadata.requires("foothill")


def test_importing_torch_gives_the_device_and_loads_nothing_heavy(run_python):
    run_python("""
        import sys, torch
        assert torch.npu.is_available() and not torch.npu.is_initialized()
        heavy = {"torch_npu", "torch._dynamo", "torch._inductor", "sympy", "expecttest"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        import torch_npu
        assert not torch.npu.is_initialized() and "torch._dynamo" not in sys.modules
    """)


def test_torch_npu_registers_the_device_when_autoloading_is_off(run_python):
    code = """
        import torch
        assert not hasattr(torch, "npu")
        import torch_npu
        assert torch.ones(2).npu().sum().item() == 2
    """
    run_python(code, TORCH_DEVICE_BACKEND_AUTOLOAD=0)


def test_registering_again_is_harmless():
    module = torch.npu
    _startup.autoload()
    _startup.require("torch_npu")
    assert torch.npu is module
    assert torch.ones(2, device="npu").sum().item() == 2


def test_off_leaves_pytorch_untouched(run_python):
    result = run_python(IS_DORMANT, FOOTHILL=" Off ")
    assert result.stdout == "torch_npu is unavailable. Foothill is dormant: FOOTHILL=off\n"
    assert result.stderr == ""


def test_a_dormant_foothill_loads_only_what_decides(run_python):
    code = "import sys, torch; print(*sorted(n for n in sys.modules if n.startswith('foothill')))"
    assert run_python(code, FOOTHILL="off").stdout == "foothill foothill._startup\n"


def test_the_command_and_the_plugin_load_no_torch(run_python):
    run_python(
        "import sys, foothill._cli.main, foothill._pytest_plugin; assert 'torch' not in sys.modules"
    )


def test_off_refuses_torch_npu_when_that_comes_first(run_python):
    result = run_python("import torch_npu", status=1, FOOTHILL="off")
    assert "torch_npu is unavailable. Foothill is dormant: FOOTHILL=off" in result.stderr


def test_another_pytorch_release_gets_one_line_and_still_imports(run_python):
    result = run_python(
        '\n    import foothill._build as b; b.TORCH_RELEASE = "2.1.0"' + IS_DORMANT,
        PYTHONWARNINGS="error::UserWarning",
    )
    (line,) = result.stderr.splitlines()
    assert f"built for PyTorch 2.1.0, not {_build.TORCH_RELEASE}" in line
    assert "built for PyTorch 2.1.0" in result.stdout


def test_a_real_torch_npu_wins(run_python, real_torch_npu):
    code = """
        import torch, torch_npu
        assert torch_npu.REAL and not hasattr(torch, "npu")
    """
    assert run_python(code, PYTHONPATH=real_torch_npu).stderr == ""


def test_compat_in_front_answers_the_real_entry_point_and_may_be_imported_first(
    run_python, real_torch_npu
):
    code = """
        import torch_npu, torch
        assert not hasattr(torch_npu, "REAL") and torch_npu.npu is torch.npu
    """
    run_python(code, PYTHONPATH=":".join([*_startup.COMPAT_FOLDERS, str(real_torch_npu)]))


def test_a_bad_mode_lists_the_good_ones(monkeypatch):
    monkeypatch.setenv("FOOTHILL", "npu")
    with pytest.raises(RuntimeError, match="FOOTHILL must be one of auto, on, off, but got 'npu'"):
        _startup._reason_to_stay_dormant()


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_only_on_registers_beside_another_accelerator(monkeypatch, kind):
    monkeypatch.setattr(getattr(torch, kind), "device_count", lambda: 1)
    monkeypatch.setenv("FOOTHILL", "")
    assert "device is usable (FOOTHILL=on" in _startup._reason_to_stay_dormant()
    monkeypatch.setenv("FOOTHILL", "ON")
    assert _startup._reason_to_stay_dormant() is None


def test_another_device_plugin_keeps_its_place(monkeypatch, tmp_path):
    install_distribution(tmp_path, "torch_other", "torch_other:load")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FOOTHILL", "auto")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "plug-in 'torch_other'" in _startup._reason_to_stay_dormant()


def test_on_says_why_it_cannot_be_obeyed(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", types.ModuleType("torch_npu"))
    monkeypatch.setenv("FOOTHILL", "on")
    assert _startup._reason_to_stay_dormant() == "another torch_npu is imported"
    assert capsys.readouterr().err == "Foothill is dormant: another torch_npu is imported\n"


def test_only_pytorchs_openmp_runtime_is_loaded(run_python):
    maps = run_python("import torch_npu; print(open('/proc/self/maps').read())").stdout
    assert len({path for path in maps.split() if re.search(r"/lib[gi]?omp5?\b", path)}) == 1
