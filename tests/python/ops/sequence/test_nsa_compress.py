import torch
import torch_npu
from float64_checks import assert_rounds, check_with_gradients
from refusals import OfValues, assert_refuses, refusals
from samples import arguments_of, call, half, int32, trained
from serving_reference import check_gradient_operator, every_half, ints, normal, npu


def compressed(x, weight, starts):
    return torch.stack([(x[i : i + 4] * weight[..., None]).sum(0) for i in starts])


@every_half
def test_nsa_compress(dtype):
    inputs, lengths = (
        (normal(17, 2, 5, dtype=dtype), normal(4, 2, dtype=dtype)),
        {"actual_seq_len": [9, 12, 17]},
    )

    def forward(x, weight):
        return torch_npu.npu_nsa_compress(x, weight, 4, 2, **lengths)

    check_with_gradients(forward, lambda *x: compressed(*x, [0, 2, 4, 12]), *inputs)
    check_gradient_operator(
        forward, lambda *x: torch_npu.npu_nsa_compress_grad(*x, 4, 2, **lengths), *inputs
    )


def test_nsa_compress_infer_waits_for_a_whole_stride():
    pages, weight, cache = normal(3, 4, 2, 5), normal(4, 2), half(3, 2, 5)
    exact = cache.cpu().double()
    options = {"block_table": int32([2, 0], [1, 1]), "actual_seq_len": [6, 5], "cache": cache}
    torch_npu.npu_nsa_compress_infer(*npu((pages, weight, ints(1, 0))), 4, 2, 4, **options)
    exact[1] = compressed(pages[[2, 0]].flatten(0, 1).double(), weight, [2])[0]
    assert_rounds(cache, exact)


SAMPLES = {
    "npu.npu_nsa_compress": lambda: call(
        trained(half(4, 2, 8)), trained(half(2, 2)), 2, 2, actual_seq_len=[4]
    ),
    "npu.npu_nsa_compress_grad": lambda: call(
        half(2, 2, 8), half(4, 2, 8), half(2, 2), 2, 2, actual_seq_len=[4]
    ),
    "npu.npu_nsa_compress_infer.cache": lambda: call(
        half(1, 4, 2, 8),
        half(2, 2),
        int32(1),
        2,
        2,
        4,
        block_table=int32([0]),
        actual_seq_len=[4],
        cache=half(2, 2, 8),
    ),
}


@refusals(("name", "changes", "message"), [
    ("npu.npu_nsa_compress", {"actual_seq_len": [3]}, "end at the number of tokens"),
    ("npu.npu_nsa_compress_infer.cache", {"slot_mapping": ints(2)}, OfValues("-1 to 1, but got 2")),
])  # fmt: skip
def test_refusals(name, changes, message):
    assert_refuses(name, arguments_of(name, SAMPLES[name]) | npu(changes), message)
