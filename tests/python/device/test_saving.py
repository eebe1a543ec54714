import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch


def state():
    base = torch.arange(12.0, device="npu:1").view(3, 4)
    weight = torch.nn.Parameter(torch.ops.npu.npu_format_cast(base.bfloat16(), 29))
    return {"base": base, "view": base.t()[1:], "weight": weight, "empty": base.new_empty(0, 2)}


def saved_and_loaded(value, legacy=False, **options):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=not legacy)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate", [saved_and_loaded, lambda x: saved_and_loaded(x, legacy=True), copy.deepcopy]
)
def test_duplicates_keep_devices_and_sharing(duplicate):
    original = state()
    twin = duplicate(original)
    torch.testing.assert_close(twin, original, check_stride=True)
    twin["base"].zero_()
    assert (twin["view"].sum(), original["view"].sum()) == (0, 54)


def test_pickling():
    torch.testing.assert_close(pickle.loads(pickle.dumps(state())), state())


@pytest.mark.parametrize(
    ("location", "device"),
    [("cpu", "cpu"), ("npu:0", "npu:0"), ({"npu:1": "npu:0"}, "npu:0"), ("npu", "npu:0")],
)
def test_map_location(location, device):
    loaded = saved_and_loaded(state(), map_location=location)
    torch.testing.assert_close(loaded, {k: v.to(device) for k, v in state().items()})


def test_a_checkpoint_loads_without_foothill(tmp_path, run_python):
    torch.save(state(), tmp_path / "state.pt")
    code = """
        import torch
        assert not hasattr(torch, "npu")
        print(torch.load("state.pt", map_location="cpu")["weight"][1].tolist())
        """
    assert run_python(code, FOOTHILL="off").stdout == "[4.0, 5.0, 6.0, 7.0]\n"


def test_dlpack_shares_memory():
    x = torch.arange(6.0, device="npu:1").view(2, 3).t()
    for shared in torch.from_dlpack(x), torch.from_dlpack(torch.to_dlpack(x)):
        assert (shared.device, shared.stride()) == (x.device, x.stride())
        shared.add_(1)
    assert x[0].tolist() == [2, 5]


def test_host_interfaces_are_refused():
    x = torch.ones(2, device="npu")
    with pytest.raises(TypeError, match="can't convert npu:0 device type tensor to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="only available on CPU"):
        ForkingPickler.dumps(x)
