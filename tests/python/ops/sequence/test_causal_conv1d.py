import pytest
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int32, on_950, trained, with_variants
from serving_reference import check_gradient_operator, every_half, ints, normal, npu


def convolved(tokens, weight):
    """Of float64 tokens that start with two from before."""
    return torch.stack(
        [sum(weight[k] * tokens[i + k] for k in range(3)) for i in range(len(tokens) - 2)]
    )


@every_half
def test_masked_causal_conv1d(dtype, ascend950):
    inputs, mask = (normal(7, 2, 5, dtype=dtype), normal(3, 5, dtype=dtype)), torch.rand(2, 7) < 0.7

    def forward(x, weight):
        return torch_npu.npu_masked_causal_conv1d(x, weight, mask=mask.npu())

    def definition(x, weight):
        return convolved(torch.cat([x.new_zeros(2, 2, 5), x]), weight) * mask.T[..., None]

    check_with_gradients(forward, definition, *inputs)
    check_gradient_operator(
        forward,
        lambda *x: torch_npu.npu_masked_causal_conv1d_backward(*x, mask=mask.npu()),
        *inputs,
    )


def test_decode_continues_after_the_accepted_tokens(ascend950):
    x, weight, states = normal(3, 3, 64), normal(3, 64), normal(4, 4, 64)
    options = npu(
        {
            "cache_indices": ints(2, -1, 0),
            "num_accepted_tokens": ints(2, 1, 3),
            "residual_connection": 1,
        }
    )
    tokens, ours = npu((x, states))
    torch_npu.npu_fused_causal_conv1d_v2(tokens, weight.npu(), ours, **options)
    exact = x.double()
    for i, line, accepted in [(0, 2, 2), (2, 0, 3)]:
        history = torch.cat([states[line, : accepted + 1], x[i]])
        exact[i] += convolved(history[-5:].double(), weight)
        states[line] = history[-4:]
    assert_rounds(tokens, exact)
    assert torch.equal(ours.cpu(), states)


@pytest.mark.parametrize("mode", ["default", "pangu"])
def test_prefill_keeps_a_state_for_each_block(mode, ascend950):
    x, weight, states = normal(12, 64), normal(3, 64), normal(6, 2, 64)
    options = {
        "query_start_loc": ints(0, 9, 12),
        "cache_indices": ints([4, 0, 2], [1, 5, 3]),
        "num_computed_tokens": ints(0, 3),
        "initial_state_idx": ints(0, 0),
        "block_idx_first_scheduled_token": ints(0, 0),
        "block_idx_last_scheduled_token": ints(2, 1),
    }
    ours = states.npu()
    out = torch_npu.npu_fused_causal_conv1d(
        x.npu(), weight.npu(), ours, block_size=4, conv_mode=mode, **npu(options)
    )
    first, second = torch.cat([x.new_zeros(2, 64), x[:9]]), torch.cat([states[1], x[9:]])
    exact = torch.cat([convolved(history.double(), weight) for history in (first, second)])
    exact[:2] *= mode == "default"
    assert_rounds(out, exact)
    for line, last in [(4, x[2:4]), (0, x[6:8]), (2, x[7:9]), (1, second[1:3]), (5, x[10:])]:
        states[line] = last
    assert torch.equal(ours.cpu(), states)


@on_950
def fused():
    return call(half(2, 2, 64), half(3, 64), half(3, 2, 64), cache_indices=int32(2, 0))


def by_block():
    names = "block_idx_first_scheduled_token", "block_idx_last_scheduled_token", "initial_state_idx"
    zeros = dict.fromkeys((*names, "num_computed_tokens"), int32(0, 0))
    return zeros | {"cache_indices": int32([2], [0])}


SAMPLES = {
    "npu.npu_masked_causal_conv1d": on_950(
        lambda: call(trained(half(4, 2, 8)), trained(half(3, 8)), mask=half(2, 4) > 0)
    ),
    "npu.npu_masked_causal_conv1d_backward": on_950(
        lambda: call(half(4, 2, 8), half(4, 2, 8), half(3, 8))
    ),
    "npu.npu_fused_causal_conv1d": with_variants(fused, by_block),
    "npu.npu_fused_causal_conv1d_v2": with_variants(fused, by_block),
}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "npu.npu_fused_causal_conv1d_v2",
            {"cache_indices": ints(0, 3)},
            OfValues("one of the 3 rows"),
        ),
        (
            "npu.npu_fused_causal_conv1d_v2",
            {"num_accepted_tokens": ints(1, 2)},
            OfValues("1 to 1, but got 2"),
        ),
        ("npu.npu_fused_causal_conv1d", {"conv_mode": "pangu"}, "num_computed_tokens must be a"),
        ("npu.npu_masked_causal_conv1d", {"weight": normal(4, 8)}, "must have shape [3, 8]"),
    ],
)
def test_refusals(name, changes, message, ascend950):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
