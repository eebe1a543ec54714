import pytest
import torch
import torch.nn.functional as F
from float64_checks import assert_rounds
from low_precision import (
    BF16,
    integers,
    pack_int4,
    words_of,
)
from ragged_experts import (
    EXPERTS,
    SIZES,
    M,
    ends,
    floats,
    nz,
    powers,
    product,
    run,
)
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int8, int32, on_950, single


@pytest.mark.parametrize("int4", [False, True])
def test_finalize_routing(tier, int4):
    x, weight = integers(M + 2, 48), integers(EXPERTS, 48, 128, limit=8)
    scale, rows, logit = powers(EXPERTS, 128), torch.rand(M + 2), torch.rand(M + 2)
    index, shared = F.pad(torch.randint(30, (M,)), (0, 2), value=-1), floats(7, 128, dtype=BF16)
    scaled = weight * scale[:, None]
    options = {"scale": words_of(scale)[:, None], "bias": 8 * scaled.sum(1)}
    y = run(
        "npu_grouped_matmul_finalize_routing", x, pack_int4(weight) if int4 else nz(weight),
        torch.tensor(SIZES), pertoken_scale=rows, logit=logit, row_index=index, output_bs=31,
        shared_input=shared, shared_input_weight=0.5, shared_input_offset=24,
        **options if int4 else {"scale": scale},
    )  # fmt: skip
    exact = torch.zeros(31, 128, dtype=torch.float64)
    for row, result in enumerate(product(x[:M], scaled)):
        exact[index[row]] += result * rows[row] * logit[row]
    exact[24:] += shared / 2
    assert_rounds(y, exact, atol=1e-4)


@refusals(("changes", "message"), [
    (lambda: {"row_index": int32(0, 1, 3, 0, 1)}, OfValues("from 0 to 2, but got 3")),
    (lambda: {"shared_input_offset": 2}, "must fit in the 3 of the result"),
    (lambda: {"shared_input_offset": -1}, "shared_input_offset is -1"),
])  # fmt: skip
def test_bad_input(ascend950, changes, message):
    name = "npu.npu_grouped_matmul_finalize_routing"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


SAMPLES = {
    "npu.npu_grouped_matmul_finalize_routing": on_950(
        lambda: call(
            int8(5, 8), int8(2, 8, 6), ends(), scale=single(2, 6), logit=single(5), output_bs=3,
            row_index=int32(0, 1, 2, 0, 1), shared_input=half(2, 6).to(BF16), group_list_type=0,
        )
    ),
}  # fmt: skip
