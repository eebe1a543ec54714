"""What the chip's cache operators ignore, race on or leave unwritten."""

import pytest
import torch
import torch_npu
from hazard_checks import with_gaps
from samples import half, int32

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("atb.npu_paged_cache_load.out", {"key": with_gaps("key")}, "writes a copy"),
        (
            "atb.npu_paged_cache_load",
            {"seq_starts": lambda a: torch.ones_like(a["context_lens"])},
            "rounds seq_starts down",
        ),
        ("atb._npu_reshape_and_cache", {"value_cache": lambda a: a["key_cache"]}, "overlaps"),
    ],
)
def test_changed_samples(run_sample, name, changes, message):
    run_sample(name)
    with pytest.raises(HazardError, match=message):
        run_sample(name, **changes)


def test_only_different_rows_race_for_a_slot():
    rows, cache = half(3, 2, 8), half(2, 4, 2, 8)
    torch_npu._npu_reshape_and_cache_siso(rows, cache, int32(-1, 5, -1))
    with pytest.raises(HazardError, match="tokens 0 and 2 both go to slot 5"):
        torch_npu._npu_reshape_and_cache_siso(rows, cache, int32(5, 1, 5))
    torch_npu._npu_reshape_and_cache_siso(rows[:1].expand(3, 2, 8), cache, int32(5, 1, 5))


def test_results_that_were_not_asked_for_are_nan(run_sample):
    returned, _ = run_sample("npu.npu_kv_rmsnorm_rope_cache", is_output_kv=False)
    assert returned[2].isnan().all() and returned[3].isnan().all()
    assert not returned[0].isnan().any()


def test_the_third_prolog_returns_empty_tensors_for_absent_results(run_sample):
    returned, given = run_sample("npu.npu_mla_prolog_v3", query_norm_flag=False)
    dtypes = torch.float32, given["weight_uq_qr"].dtype, torch.float32
    assert [(x.shape, x.dtype) for x in returned[2:]] == [((0,), dtype) for dtype in dtypes]
