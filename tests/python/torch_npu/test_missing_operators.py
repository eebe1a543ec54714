import runpy
from pathlib import Path

import pytest
import torch
import torch_npu

from foothill import _C

# It drives a security feature of Ascend hosts, which has no meaning on a CPU.
MISSING = "obfuscation_initialize"


@pytest.mark.parametrize("owner", [torch_npu, torch.ops.npu], ids=["torch_npu", "torch.ops"])
def test_the_error_says_whether_upstream_has_the_operator(owner):
    assert not hasattr(owner, MISSING)
    with pytest.raises(NotImplementedError, match=f"{MISSING} is an operator of upstream's"):
        getattr(owner, MISSING)
    with pytest.raises(AttributeError, match="has no attribute 'npu_rms_nrom'") as error:
        owner.npu_rms_nrom  # noqa: B018
    assert not isinstance(error.value, NotImplementedError)


def test_operators_keep_the_module_that_fx_prints():
    assert torch.ops.npu.npu_gelu.__module__ == "torch._ops.npu"
    with torch.library._scoped_library("npu", "FRAGMENT") as library:
        library.define("defined_later(Tensor x) -> Tensor")
        assert torch_npu.defined_later.__module__ == "torch._ops.npu"


def test_every_operator_is_listed_and_the_page_is_current():
    listed = {name for name, *_ in _C.catalogue()}
    defined = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    public = {name for name in defined if name.startswith(("npu::", "atb::", "mindiesd::"))}
    assert {name for name in public - listed if "::_" not in name} == set()
    assert listed <= defined
    tool = runpy.run_path(str(Path(__file__).parents[3] / "tools" / "operators_page.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/operators_page.py"
