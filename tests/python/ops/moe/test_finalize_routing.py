import itertools

import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, every_float
from low_precision import call
from refusals import OfValues, assert_refuses, refusals
from routing_reference import choices, order
from samples import arguments_of, half


@every_float
@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("plain", [False, True])
def test_finalize_routing(tier, dtype, mode, plain):
    shapes = [(15, 37), (5, 37), (5, 37), (4, 37), (5, 3)]
    rows, skip1, skip2, bias, scales = (torch.randn(shape).to(dtype) for shape in shapes)
    index, experts = torch.randperm(15).int() - mode % 2, torch.randint(4, (5, 3)).int()
    extras = [None] * 4 if plain else [skip1, skip2, bias, scales]
    y = call(
        torch_npu.npu_moe_finalize_routing, rows.view(3, 5, 37) if mode % 2 else rows, *extras,
        index, None if plain else experts, mode, 3 if plain else 1,
    )  # fmt: skip
    exact = torch.zeros(5, 37).double() if plain else skip1.double() + skip2
    for token, choice in itertools.product(range(5), range(3)):
        source = index[token * 3 + choice if mode >= 2 else choice * 5 + token]
        row = rows[source].double() * (source >= 0)
        exact[token] += (
            row if plain else scales[token, choice] * (row + bias[experts[token, choice]])
        )
    assert_rounds(y, exact)


SAMPLES = {
    "npu.npu_moe_finalize_routing": lambda: samples.call(
        half(4, 8), half(2, 8), None, half(3, 8), half(2, 2), order(), choices()
    ),
}


@refusals(
    ("changes", "message"),
    [
        (lambda: {"expanded_src_to_dst_row": order() + 1}, OfValues("-1 to 3, but got 4")),
        (lambda: {"bias": half(2, 8)}, OfValues("from 0 to 1, but got 2")),
    ],
)
def test_refusals(changes, message):
    name = "npu.npu_moe_finalize_routing"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
