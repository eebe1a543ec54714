"""What the chip's fused operators ignore, race on or leave unwritten."""

import pytest
import torch
import torch_npu
from samples import find, half, int8, int32, samples_of_families, single
from torch.testing import assert_close

from foothill import HazardError, HazardWarning

pytestmark = pytest.mark.usefixtures("checks")


@pytest.fixture
def run(request):
    """Calls an operator on its sample, with some arguments changed. Each change is a function of
    the sample's arguments, or a value."""

    def run(name, **changes):
        sample = samples_of_families()[name]
        if hasattr(sample, "on_950"):
            request.getfixturevalue("ascend950")
        operator, (args, kwargs) = find(name), sample()
        names = (argument.name for argument in operator._schema.arguments)
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= {key: x(given) if callable(x) else x for key, x in changes.items()}
        return operator(**given), given

    return run


def with_gaps(name):
    return lambda given: torch.stack([given[name]] * 2, -1)[..., 0]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("npu.npu_fused_causal_conv1d", {"activation": "silu"}, "ignores activation"),
        ("npu.npu_fused_causal_conv1d", {"bias": lambda a: a["weight"][0]}, "ignores bias"),
        ("npu.npu_recurrent_gated_delta_rule", {"state": lambda a: a["state"].float()}, "bfloat16"),
        ("atb.npu_ring_mla", {"pre_out": lambda a: a["q_nope"]}, "ignores pre_out"),
        ("atb.npu_ring_mla.out", {"output": with_gaps("output")}, "writes a copy"),
        ("atb.npu_paged_cache_load.out", {"key": with_gaps("key")}, "writes a copy"),
        (
            "atb.npu_paged_cache_load",
            {"seq_starts": lambda a: torch.ones_like(a["context_lens"])},
            "rounds seq_starts down",
        ),
        ("atb._npu_reshape_and_cache", {"value_cache": lambda a: a["key_cache"]}, "overlaps"),
        (
            "npu.npu_top_k_top_p_sample",
            {"q": lambda a: a["logits"].float(), "post_sample": "multiNomial"},
            "ignores q",
        ),
    ],
)
def test_changed_samples(run, name, changes, message):
    run(name)
    with pytest.raises(HazardError, match=message):
        run(name, **changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_npu.npu_top_k_top_p(half(1, 1100), k=int32(1025)), "k up to 1024"),
        (
            lambda: torch_npu.npu_top_k_top_p_sample(half(1, 1100), int32(1025), half(1).abs()),
            "ignores top_k when it is above 1024",
        ),
        (
            lambda: torch_npu.npu_swiglu_quant(half(2, 8), offsets=single(4), quant_mode=1),
            "ignores offsets",
        ),
        (
            lambda: torch_npu.npu_dequant_swiglu_quant(
                half(2, 8), quant_offset=single(4), quant_mode=1
            ),
            "ignores quant_offset",
        ),
        (
            lambda: torch_npu.npu_dequant_swiglu_quant(half(2, 8), activate_dim=0),
            "before the Ascend",
        ),
        (
            lambda: torch_npu.npu_quantize(half(4, 4), half(4), None, torch.qint8, 0, False),
            "ignores axis",
        ),
        (lambda: torch_npu.npu_convert_weight_to_int4pack(int8(2, 8).int() + 24), "low four bits"),
        (
            lambda: torch_npu.npu_ffn(
                half(2, 4), half(4, 8), half(8, 4), "relu", output_dtype=torch.bfloat16
            ),
            "ignores output_dtype",
        ),
        (
            lambda: torch.ops.mindiesd.la(*half(3, 1, 2, 100, 128)),
            "lengths in multiples of 256",
        ),
    ],
)
def test_calls(call, message):
    with pytest.raises(HazardError, match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "message"),
    [(torch.float16, "epsilon to float16"), (torch.bfloat16, "beta2 to bfloat16")],
)
def test_adam_numbers_that_the_dtype_cannot_hold(dtype, message):
    grad, *out = torch.ones(4, 3, dtype=dtype).npu()
    with pytest.raises(HazardError, match=message):
        torch_npu.npu_apply_adam_w(
            1, 1, 1e-3, 0, 0.9, 0.999, 1e-8, grad, None, False, False, out=out
        )
    assert all(x.eq(1).all() for x in out)


def test_only_different_rows_race_for_a_slot():
    rows, cache = half(3, 2, 8), half(2, 4, 2, 8)
    torch_npu._npu_reshape_and_cache_siso(rows, cache, int32(-1, 5, -1))
    with pytest.raises(HazardError, match="tokens 0 and 2 both go to slot 5"):
        torch_npu._npu_reshape_and_cache_siso(rows, cache, int32(5, 1, 5))
    torch_npu._npu_reshape_and_cache_siso(rows[:1].expand(3, 2, 8), cache, int32(5, 1, 5))


def test_an_output_may_replace_an_input_but_not_straddle_it(run):
    run("atb._npu_flash_attention_unpad", out=lambda a: a["query"])
    both = half(6, 2, 16)
    with pytest.raises(HazardError, match="out is written and overlaps query"):
        run("atb._npu_flash_attention_unpad", query=both[:5], out=both[1:])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("atb._npu_paged_attention", "out"),
        ("atb._npu_paged_attention_quant", "out"),
        ("atb._npu_flash_attention", "out"),
        ("atb._npu_rotary_embedding", "key"),
        ("atb._npu_matmul_add_fp32", "C"),
        ("atb._npu_quantize_per_tensor", "y"),
        ("atb._npu_group_topk", "self"),
    ],
)
def test_atb_refuses_an_output_with_gaps(run, name, output):
    with pytest.raises(RuntimeError, match=f"{output} must be contiguous"):
        run(name, **{output: with_gaps(output)})


def test_all_of_an_atb_triangle_is_checked(run):
    mask = torch.ones(8, 8).triu(1).half().npu() * -10000  # With zeros of either sign.
    run("atb.npu_ring_mla", mask=mask)
    mask[5, 2] = 1
    with pytest.raises(RuntimeError, match="another pattern"):
        run("atb.npu_ring_mla", mask=mask)


def test_a_second_rotary_table(run_python):
    run_python(
        """
        import foothill, pytest, torch, torch_npu

        def rotate(table):
            query, key = torch.ones(2, 2, 8).half().npu()
            torch_npu._npu_rotary_embedding(torch.tensor([3, 1]).npu(), query, key, 8, table, True)

        table = torch.randn(5, 8).half().npu()
        rotate(table)
        rotate(table.clone())
        with pytest.raises(foothill.HazardError, match="differs from the first"):
            rotate(table * 2)
    """,
        FOOTHILL_CHECKS="strict",
    )


@pytest.mark.parametrize(
    ("name", "changes", "results"),
    [
        ("npu.npu_top_k_top_p_sample", {}, [1]),
        ("npu.npu_block_sparse_attention", {"softmax_lse_flag": 0}, [1]),
        ("npu.npu_kv_rmsnorm_rope_cache", {"is_output_kv": False}, [2, 3]),
    ],
)
def test_results_that_were_not_asked_for_are_nan(run, name, changes, results):
    returned, _ = run(name, **changes)
    assert all(returned[i].isnan().all() for i in results)
    assert not returned[0].isnan().any()


def test_rows_of_no_sequence_are_nan(run):
    _, given = run(
        "atb._npu_flash_attention_unpad", seq_len=torch.tensor([2, 1], dtype=torch.int32)
    )
    assert given["out"].isnan().flatten(1).all(1).tolist() == [False] * 3 + [True] * 2


def test_the_third_prolog_returns_empty_tensors_for_absent_results(run):
    returned, given = run("npu.npu_mla_prolog_v3", query_norm_flag=False)
    dtypes = torch.float32, given["weight_uq_qr"].dtype, torch.float32
    assert [(x.shape, x.dtype) for x in returned[2:]] == [((0,), dtype) for dtype in dtypes]


def test_a_block_sparse_gradient_without_its_statistics(checks):
    qkv = [half(1, 2, 9, 128).requires_grad_() for _ in range(3)]

    def gradients(flag):
        out, _ = torch_npu.npu_block_sparse_attention(
            *qkv,
            torch.ones(1, 2, 1, 1, dtype=torch.int8).npu(),
            [128, 128],
            q_input_layout="BNSD",
            kv_input_layout="BNSD",
            num_key_value_heads=2,
            scale_value=0.1,
            softmax_lse_flag=flag,
        )
        return torch.autograd.grad(out, qkv, torch.ones_like(out))

    expected = gradients(1)
    checks("warn")
    with pytest.warns(HazardWarning, match="softmax_lse was not written"):
        assert_close(gradients(0), expected)


def test_a_token_does_not_read_an_unwritten_row_of_weight_zero():
    rows = torch.tensor([[1.0] * 4, [torch.nan] * 4]).npu()
    out = torch_npu.npu_moe_token_unpermute(rows, int32(0, 1), torch.tensor([[0.5, 0]]).npu())
    assert out.tolist() == [[0.5] * 4]
