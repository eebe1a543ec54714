import pytest
import samples
import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients
from low_precision import BF16, FP16, FP32, assert_same
from refusals import OfValues, assert_refuses, refusals
from routing_reference import order
from samples import arguments_of, half, int32, trained

TOKENS, EXPERTS = 7, 5


def routed(padded):
    """A map, the token and expert of each permuted row, and the operators' sorted_indices."""
    flags = torch.rand(TOKENS, EXPERTS).argsort(1) < 2
    pairs = []
    for expert in range(EXPERTS):
        own, others = ([t for t in range(TOKENS) if flags[t, expert] == v] for v in (True, False))
        pairs += [(token, expert) for token in ((own + others)[:3] if padded else own)]
    token, expert = torch.tensor(pairs).T
    indices = token if padded else torch.tensor([pairs.index(pair) for pair in sorted(pairs)])
    return flags.npu(), token, expert, indices.int().npu()


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_permuting_by_a_map(dtype, padded):
    flags, token, expert, indices = routed(padded)

    def permute(x, probs):
        rows, weights, got = torch_npu.npu_moe_token_permute_with_routing_map(
            x, flags, probs=probs, num_out_tokens=len(token), drop_and_pad=padded
        )
        assert_same(got, indices)
        return torch.cat([rows, weights[:, None]], 1)

    def definition(x, probs):
        return torch.cat([x[token], probs[token, expert, None]], 1)

    inputs = torch.randn(TOKENS, 19).to(dtype), torch.rand(TOKENS, EXPERTS).to(dtype)
    check_with_gradients(permute, definition, *inputs)

    dy, exact = torch.randn(len(token), 20).to(dtype), [trained(x.double()) for x in inputs]
    gradients = torch_npu.npu_moe_token_permute_with_routing_map_grad(
        dy[:, :19].npu(), dy[:, 19].npu(), indices, flags, EXPERTS, TOKENS, padded
    )
    definition(*exact).backward(dy.double())
    for gradient, x in zip(gradients, exact, strict=True):
        assert_rounds(gradient, x.grad)


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_unpermuting_by_a_map(dtype, padded):
    flags, token, expert, indices = routed(padded)
    shape, options = [TOKENS, 19], {"routing_map": flags, "drop_and_pad": padded}

    def unpermute(rows, probs=None):
        operator = torch_npu.npu_moe_token_unpermute_with_routing_map
        return operator(rows, indices, shape, probs=probs, **options)

    def definition(rows, probs=None):
        weights = 1 if probs is None else probs[token, expert]
        return ((torch.arange(TOKENS)[:, None] == token) * weights).double() @ rows

    inputs = torch.randn(len(token), 19).to(dtype), torch.rand(TOKENS, EXPERTS).to(dtype)
    check_with_gradients(unpermute, definition, *inputs)
    check_with_gradients(unpermute, definition, inputs[0])

    rows, probs = (x.npu() for x in inputs)
    _, order, owners, _ = torch_npu._npu_moe_token_unpermute_with_routing_map(
        rows, indices, shape, probs=probs, **options
    )
    dy, exact = torch.randn(shape).to(dtype), [trained(x.double()) for x in inputs]
    gradients = torch_npu.npu_moe_token_unpermute_with_routing_map_grad(
        dy.npu(), order, owners, flags, rows, probs, padded, shape
    )
    definition(*exact).backward(dy.double())
    for gradient, x in zip(gradients, exact, strict=True):
        assert_rounds(gradient, x.grad)


def flags():
    return int32([1, 1, 0], [0, 1, 1]).bool()


def unpermuted(**options):
    probs = {"probs": trained(half(2, 3)), "routing_map": flags()}
    return samples.call(trained(half(4, 8)), order(), [2, 8], **probs, **options)


SAMPLES = {
    "npu.npu_moe_token_permute_with_routing_map": lambda: samples.call(
        trained(half(2, 8)), flags(), probs=trained(half(2, 3)), num_out_tokens=4
    ),
    "npu.npu_moe_token_permute_with_routing_map_grad": lambda: samples.call(
        half(4, 8), half(4), order(), flags(), 3, 2, False
    ),
    "npu.npu_moe_token_unpermute_with_routing_map": unpermuted,
    "npu._npu_moe_token_unpermute_with_routing_map": unpermuted,
    "npu.npu_moe_token_unpermute_with_routing_map_grad": lambda: samples.call(
        half(2, 8), order(), order(), flags(), half(4, 8), half(2, 3), False, [2, 8]
    ),
}
STATISTICS = {"npu._npu_moe_token_unpermute_with_routing_map": {3}}


@refusals(
    ("name", "changes", "message"),
    [
        (
            "permute_with_routing_map",
            lambda: {"num_out_tokens": 2},
            OfValues("each token's experts"),
        ),
        (
            "unpermute_with_routing_map",
            lambda: {"drop_and_pad": True},
            OfValues("0 to 1, but got 2"),
        ),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_moe_token_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)
