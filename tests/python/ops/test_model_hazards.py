"""What the chip's norms, rotations, gates and routings ignore or leave unwritten."""

import pytest
import torch
import torch_npu
from samples import find, half, int8, int32, samples_of_families, single, trained
from torch.testing import assert_close

from foothill import HazardError

pytestmark = pytest.mark.usefixtures("checks")


@pytest.fixture
def run(request):
    """Calls an operator on its sample, with some arguments changed."""

    def run(name, **changes):
        sample = samples_of_families()[f"npu.{name}"]
        if hasattr(sample, "on_950"):
            request.getfixturevalue("ascend950")
        operator, (args, kwargs) = find(f"npu.{name}"), sample()
        names = (argument.name for argument in operator._schema.arguments)
        return operator(**dict(zip(names, args, strict=False)) | kwargs | changes)

    return run


def is_unwritten(tensor):
    marks = (
        tensor.isnan() if tensor.is_floating_point() else tensor == torch.iinfo(tensor.dtype).min
    )
    return tensor.numel() > 0 and bool(marks.all())


@pytest.mark.parametrize(
    ("name", "changes", "positions"),
    [
        ("npu_add_layer_norm", {"additional_output": False}, [3]),
        ("npu_add_rms_norm_quant", {"scales2": None, "zero_points2": None}, [1]),
        ("npu_add_rms_norm_dynamic_quant", {"output_mask": [True, False]}, [1, 4]),
        ("npu_group_norm_swish_grad", {"grad_input_mask": [False] * 3}, [1, 2]),
        ("npu_moe_gating_top_k", {"out_flag": False}, [2]),
        ("npu_moe_init_routing_v2", {"expert_tokens_num_flag": False}, [2, 3]),
        ("npu_moe_re_routing", {"per_token_scales": None}, [1]),
        ("npu_moe_token_unpermute_grad_v2", {"probs": None}, [1]),
    ],
)
def test_results_that_were_not_asked_for_are_unwritten(run, name, changes, positions):
    results = run(name, **changes)
    assert [i for i, result in enumerate(results) if is_unwritten(result)] == positions


def test_the_gradients_of_rotary_tables_are_written_only_if_one_requires_it():
    x, table = half(1, 3, 2, 8), half(1, 3, 1, 8)
    dx, *unwritten = torch_npu.npu_rotary_mul_backward(x, x, table, table)
    assert all(map(is_unwritten, unwritten))
    again, dcos, _ = torch_npu.npu_rotary_mul_backward(x, x, table, trained(table.clone()))
    assert_close((again, dcos), (dx, x.float().square().sum(2, keepdim=True).half()))


def test_the_gradient_of_add_layer_norm_has_the_dtype_of_x1():
    x1, x2, gamma = half(3, 8), single(3, 8), single(8)
    y, mean, rstd, _ = torch_npu.npu_add_layer_norm(x1, x2, gamma, gamma)
    gradients = torch_npu.npu_add_layer_norm_backward(y, x1, x2, rstd, mean, gamma, None)
    assert [x.dtype for x in gradients] == [torch.float16] * 2 + [torch.float32] * 2


def rotate(batch, heads, mode):
    table = half(1, 2, 1, 2)
    return torch_npu.npu_rotary_mul(half(batch, 2, heads, 2), table, table, mode)


def rotate_in_place(layout):
    return torch_npu.npu_apply_rotary_pos_emb(*(half(1, 1, 1, 64) for _ in range(4)), layout)


def convolve(stride):
    return torch_npu.npu_conv2d(half(1, 1, 4, 4), half(1, 1, 2, 2), None, stride, [0, 0], [1, 1], 1)


def unpermute(shape):
    return torch_npu.npu_moe_token_unpermute(half(2, 4), int32(1, 0), restore_shape=shape)


def finalize(k):
    rows, scales = half(2, 4), half(1, 2)
    return torch_npu.npu_moe_finalize_routing(rows, *[None] * 3, scales, int32(1, 0), None, k=k)


def route(x):
    return torch_npu.npu_moe_init_routing_v2(x, int32([0], [1]), expert_num=2, quant_mode=1)


def multiply(scale):
    options = {"split_item": 2, "group_type": 0, "output_dtype": torch.int32}
    return torch_npu.npu_grouped_matmul(
        [int8(2, 4)], [int8(1, 4, 4)], scale=scale, group_list=int32(2).long(), **options
    )


def multiply_and_finalize(n):
    weight = torch_npu.npu_format_cast(int8(1, 32, n), 29)
    options = {"scale": single(1, n), "row_index": int32(0, 1).long(), "logit": single(2)}
    return torch_npu.npu_grouped_matmul_finalize_routing(
        int8(2, 32), weight, int32(2).long(), pertoken_scale=single(2), **options
    )


@pytest.mark.parametrize(
    ("function", "sound", "hazardous", "message"),
    [
        (lambda n: rotate(n, 2, "half"), 999, 1000, "below 1000"),
        (lambda n: rotate(n, 2, "interleave"), 499, 500, "below 1000"),
        (rotate_in_place, "BSH", "bnsd", "unknown layout 'bnsd'"),
        (convolve, [1, 1, 1, 1], [1, 1, 2, 2], "first 2 values of stride"),
        (unpermute, [2, 4], [1, 4], "ignores restore_shape"),
        (finalize, 2, 3, "ignores k"),
        (lambda make: route(make(2, 4)), half, int8, "int8 x"),
        (lambda n: multiply([single(1, 4)] * n), 0, 1, "ignores scale"),
        (multiply_and_finalize, 256, 224, "from 256 on"),
    ],
)
def test_a_call_that_a_chip_would_get_wrong_is_a_hazard(function, sound, hazardous, message):
    function(sound)
    with pytest.raises(HazardError, match=message):
        function(hazardous)


def test_the_hidden_write_of_grouped_matmul_add_is_a_hazard(run):
    with pytest.raises(HazardError, match="writes the sum into self"):
        run("npu_grouped_matmul_add")


def gate(x, keeps):
    return torch_npu.npu_moe_gating_top_k(x, 2, out_flag=keeps)[0]


def sinkhorn(x, keeps):
    return torch_npu.npu_mhc_sinkhorn(x[None], num_iters=2, out_flag=int(keeps))[0]


def mix(x, keeps):
    streams, phi, alpha = x.repeat(1, 1, 4).half(), x.new_ones(24, 64), x.new_ones(3)
    return torch_npu.npu_mhc_pre(streams, phi, alpha, x.new_ones(24), out_flag=int(keeps))[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (gate, "out_flag"),
        (sinkhorn, "out_flag"),
        (mix, "out_flag"),
        (lambda x, trans: torch_npu.npu_diou(x, x * 2, trans), "trans=True"),
        (lambda x, keeps: torch_npu.npu_ciou(x, x * 2, True, False, 0, keeps), "atan_sub_flag"),
    ],
)
def test_a_gradient_that_a_chip_lacks_is_a_hazard_of_the_backward_pass(
    function, message, compiled, request
):
    if function in (sinkhorn, mix):
        request.getfixturevalue("ascend950")
    if compiled:
        function = torch.compile(function, backend="npu", fullgraph=True)
    function(trained(single(4, 4)), True).sum().backward()
    loss = function(trained(single(4, 4)), False).sum()
    with pytest.raises(HazardError, match=message):
        loss.backward()


def test_the_gradient_of_what_is_added_before_a_softmax_is_a_hazard():
    scores = trained(half(1, 32, 128, 128))
    y = torch_npu.npu_dropout_with_add_softmax(scores, trained(half(*scores.shape)), 1, 0.1, -1)[2]
    torch.autograd.grad(y.sum(), scores, retain_graph=True)
    with pytest.raises(HazardError, match="gives x1 the result's gradient"):
        y.sum().backward()


def test_ciou_has_no_gradient_on_the_950(ascend950):
    boxes = trained(single(4, 1024))
    overlaps = torch_npu.npu_ciou(boxes, boxes * 2, True, False, 0, True)
    with pytest.raises(NotImplementedError, match="npu_ciou has no derivative on the Ascend 950"):
        overlaps.sum().backward()
