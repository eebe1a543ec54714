import pytest
import samples
import torch
import torch.nn.functional as F
from float64_checks import assert_rounds, check_with_gradients, every_float
from low_precision import FP32, INT8, INT32, assert_same, call, ones
from refusals import OfValues, assert_refuses, refusals
from routing_reference import choices, order, ranked
from samples import arguments_of, half, int32, trained
from torch_npu import npu_moe_token_permute, npu_moe_token_unpermute


@every_float
@pytest.mark.parametrize(("wanted", "kept"), [(None, 57), (99, 57), (20, 20), (-7, 50)])
def test_permute_and_unpermute(tier, dtype, wanted, kept):
    tokens, experts = torch.randn(19, 53).to(dtype), torch.randint(5, (19, 3))
    order = torch.tensor(ranked((-experts).flatten().tolist()))
    _, rows = call(npu_moe_token_permute, tokens, experts, wanted)
    assert rows.dtype == INT32
    assert_same(rows, order.argsort())
    check_with_gradients(
        lambda x: npu_moe_token_permute(x, experts.npu(), wanted)[0],
        lambda x: x[order[:kept] // 3],
        tokens,
    )

    def restored(x):
        return F.pad(x, (0, 0, 0, 57 - kept))[rows.long()]

    permuted = torch.randn(kept, 53).to(dtype)
    check_with_gradients(lambda x: npu_moe_token_unpermute(x, rows.npu()), restored, permuted)
    for probs in torch.rand(19, 3), torch.rand(19, 3).to(dtype):
        check_with_gradients(
            lambda x, p: npu_moe_token_unpermute(x, rows.npu(), p),
            lambda x, p: (restored(x).view(19, 3, 53) * p[..., None]).sum(1),
            permuted,
            probs,
            atol=1e-5,
        )


def test_one_expert_each_repeated_rows_and_no_tokens():
    tokens = torch.arange(6, dtype=INT8).view(2, 3).T
    permuted, rows = call(npu_moe_token_permute, tokens, torch.tensor([4, 0, 4], dtype=INT32))
    assert (permuted.tolist(), rows.tolist()) == ([[1, 4], [0, 3], [2, 5]], [1, 0, 2])
    check_with_gradients(
        lambda x: npu_moe_token_unpermute(x, int32(1, 1, 0)),
        lambda x: x[[1, 1, 0]],
        torch.randn(3, 4),
    )
    permuted, rows = call(npu_moe_token_permute, torch.ones(0, 4), torch.ones(0, 2, dtype=INT32))
    assert call(npu_moe_token_unpermute, permuted, rows, torch.ones(0, 2)).shape == (0, 4)


def test_the_older_gradient_operators():
    x, dy, rows = ones(2, 3), torch.randn(4, 3).npu(), int32(2, 0, 3, 1)
    dx = torch.ops.npu.npu_moe_token_permute_grad(x, dy, int32([1, 0], [1, 0]), rows)
    assert_same(dx, torch.stack([dy[2] + dy[0], dy[3] + dy[1]]))
    dpermuted, dprobs = torch.ops.npu.npu_moe_token_unpermute_grad(dy, x, rows, 2 * ones(2, 2))
    assert dpermuted.eq(2).all()
    assert_rounds(dprobs, dy.cpu().double().sum(1)[[2, 0, 3, 1]].view(2, 2))


def test_the_gradients_keep_no_tokens_without_probs():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype), lambda x: x):
        npu_moe_token_unpermute(*npu_moe_token_permute(trained(half(2, 8)), choices()))
    assert saved == [INT32, INT32]


SAMPLES = {
    "npu.npu_moe_token_permute": lambda: samples.call(trained(half(2, 8)), choices()),
    "npu.npu_moe_token_permute_grad": lambda: samples.call(
        half(2, 8), half(4, 8), choices(), order()
    ),
    "npu.npu_moe_token_permute_grad_v2": lambda: samples.call(
        half(4, 8), order(), 2, torch.float16, 2
    ),
    "npu.npu_moe_token_unpermute": lambda: samples.call(
        trained(half(4, 8)), order(), trained(half(2, 2))
    ),
    "npu.npu_moe_token_unpermute_grad": lambda: samples.call(
        half(4, 8), half(2, 8), order(), half(2, 2)
    ),
    "npu.npu_moe_token_unpermute_grad_v2": lambda: samples.call(
        half(4, 8), order(), 4, torch.float16
    ),
}


@refusals(
    ("name", "changes", "message"),
    [
        ("permute", lambda: {"indices": int32(0, 1, 2)}, "indices must have shape [2]"),
        ("permute", lambda: {"indices": ones(2)}, "indices must be int32 or int64"),
        ("permute_grad_v2", lambda: {"tokens_dtype": FP32}, "tokens_dtype must be"),
        (
            "unpermute",
            lambda: {"sorted_indices": order() + 1},
            OfValues("0 to 3, but got 4 at position 3"),
        ),
        ("unpermute", lambda: {"sorted_indices": order() - 1}, OfValues("from 0 to 3, but got -1")),
        ("unpermute", lambda: {"probs": ones(2, 3)}, "sorted_indices must have shape [6]"),
    ],
)
def test_refusals(name, changes, message):
    name = f"npu.npu_moe_token_{name}"
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | changes(), message)


@refusals(
    ("name", "changes", "message"),
    [
        ("permute", lambda: {"padded_mode": True}, "padded_mode"),
        ("unpermute", lambda: {"padded_mode": True}, "padded_mode"),
    ],
)
def test_what_is_not_implemented(name, changes, message):
    name = f"npu.npu_moe_token_{name}"
    assert_refuses(
        name, arguments_of(name, SAMPLES[name]) | changes(), message, NotImplementedError
    )
