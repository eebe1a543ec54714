"""Each fusion: that it happens, that it changes nothing, and what `explain` says when it cannot."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import torch_npu
import torchair
from torch.testing import assert_close

import foothill
from foothill import _C

FUSED_BMM = "npu_transpose_batchmatmul"


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to(dtype).npu()


def operands(k=128, n=256, m=5, batch=3, dtype=torch.float32):
    return randn(batch, m, k, dtype=dtype), randn(batch, k, n, dtype=dtype)


def explain(capsys, function, *inputs, **options):
    foothill.explain(function, *inputs, **options)
    return capsys.readouterr().out


def swapped(a, b):
    return torch.bmm(a, b).transpose(0, 1)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda a, b: swapped(a, b).contiguous(), torch.float16),
        (lambda a, b: (a @ b).transpose(-2, -3).reshape(5, -1), torch.bfloat16),
        (lambda a, b: torch.bmm(a, b).view(3, 5, 256).permute(1, 0, 2).flatten(1), torch.float32),
    ],
)
def test_the_transposed_product_is_written_without_a_copy(compiler, function, dtype):
    inputs = operands(dtype=dtype)
    assert_close(compiler(function)(*inputs), function(*inputs), check_stride=True)
    assert compiler.operators() in ([FUSED_BMM], [FUSED_BMM, "reshape"])


def test_a_transposed_input_is_absorbed(compiler):
    def function(a, b):
        return (a.transpose(0, 1) @ b).transpose(0, 1).contiguous()

    inputs = randn(5, 3, 128), randn(3, 128, 128)
    assert_close(compiler(function)(*inputs), function(*inputs))
    assert compiler.operators() == [FUSED_BMM]


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y,
        lambda y: y.clone().transpose(0, 1).view(15, -1),
        lambda y: y.as_strided((4, 4), (256, 1)).clone(),
        lambda y: F.dropout(y, 0.5).contiguous(),
    ],
)
def test_strides_that_could_show_are_kept(compiler, after):
    def function(a, b):
        return after(swapped(a, b))

    inputs, results = operands(), []
    for call in (compiler(function), function):
        torch.manual_seed(1)
        results.append(call(*inputs))
    assert_close(*results, check_stride=True)
    assert FUSED_BMM in compiler.operators()


def test_dynamic_sizes_compile_again_only_when_the_conditions_change(compiler):
    compiled = compiler(swapped, dynamic=True)
    for sizes in [(128, 256, 5, 3), (384, 128, 7, 4), (96, 256, 5, 3)]:
        inputs = operands(*sizes)
        assert_close(compiled(*inputs), swapped(*inputs), check_stride=True, rtol=0, atol=1e-4)
    assert [FUSED_BMM in compiler.operators(i) for i in range(len(compiler.graphs))] == [
        True,
        False,
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_through_a_fusion(compiler, dynamic):
    def function(a, b):
        return swapped(a, b).flatten(1).tanh()

    compiled = compiler(function, dynamic=dynamic)
    for m in (128, 6):
        inputs = [(tensor / 8).requires_grad_() for tensor in operands(m=m)]
        gradients = [torch.autograd.grad(f(*inputs).sum(), inputs) for f in (compiled, function)]
        assert_close(*gradients)
    assert FUSED_BMM in compiler.operators(0)


def on_two_streams(a, b):
    with torchair.scope.npu_stream_switch("side"), torchair.scope.limit_core_num(2, 4):
        product = torch.bmm(a, b)
    return product.transpose(0, 1)


def with_another_user(a, b):
    product = torch.bmm(a, b)
    return product.transpose(0, 1) + product.sum()


@pytest.mark.parametrize(
    ("function", "sizes", "obstacle"),
    [
        (swapped, {"n": 192}, "N is 192, not a multiple of 128"),
        (swapped, {"k": 65536, "n": 128, "batch": 1, "m": 1}, "K is 65536, above 65535"),
        (swapped, {"dtype": torch.int32}, "the dtype is torch.int32"),
        (lambda a, b: (a @ b).transpose(1, 2), {}, "ordered [0, 2, 1], not [1, 0, 2]"),
        (lambda a, b: (a @ b).view(5, 3, -1).transpose(0, 1), {}, "a view changes the shape"),
        (on_two_streams, {}, "it crosses streams: 'side' and the default"),
        (with_another_user, {}, "an intermediate value has another user: sum at"),
        (lambda a, b: swapped(a.cpu(), b.cpu()), {}, "it runs on cpu"),
    ],
)
def test_near_misses_of_the_transposed_product(capsys, function, sizes, obstacle):
    text = explain(capsys, function, *operands(**sizes))
    assert text.startswith("1 graph: 0 fused, 1 near miss\n")
    assert obstacle in text


def test_explain_names_the_users_line_and_counts_repeats(capsys):
    def model(a, b):
        return swapped(a, b), swapped(a + 1, b), swapped(a[..., :64], b[:, :64])

    line = f"    {__file__}:{inspect.getsourcelines(swapped)[1] + 1}"
    line += ": return torch.bmm(a, b).transpose(0, 1)"
    assert explain(capsys, model, *operands()).splitlines() == [
        "1 graph: 2 fused, 1 near miss",
        f"fused: {FUSED_BMM} (2 times)",
        line,
        f"not fused: {FUSED_BMM}: K is 64, not a multiple of 128",
        line,
    ]


def test_a_whole_match_on_a_side_stream_fuses(compiler):
    def function(a, b):
        with torchair.scope.npu_stream_switch("side"):
            return swapped(a, b)

    inputs = operands()
    assert_close(compiler(function)(*inputs), function(*inputs))
    assert FUSED_BMM in compiler.operators()


def test_torch_streams_count_too(capsys):
    side = torch.npu.Stream()

    def function(a, b):
        with torch.npu.stream(side):
            product = torch.bmm(a, b)
        return product.transpose(0, 1)

    assert "it crosses streams" in explain(capsys, function, *operands())


def test_streams_count_in_training(capsys):
    inputs = [tensor.requires_grad_() for tensor in operands()]
    assert "it crosses streams" in explain(capsys, lambda a, b: on_two_streams(a, b) * 2, *inputs)


@pytest.mark.parametrize("before", ["bmm", "mul"])
def test_a_custom_pass_may_add_nodes_without_fake_results(compiler, before):
    def negate_an_operand(module, *_):
        (node,) = (node for node in module.graph.nodes if node.name == before)
        with module.graph.inserting_before(node):
            node.update_arg(
                0, module.graph.call_function(torch.ops.aten.neg.default, node.args[:1])
            )

    compiler.config.post_grad_custom_pre_pass = negate_an_operand
    inputs = operands()
    assert_close(compiler(lambda a, b: swapped(a, b) * 2)(*inputs), swapped(*inputs) * -2)


def test_fusion_can_be_turned_off(compiler):
    compiler.config.experimental_config.pattern_fusion_pass = False
    compiler(swapped)(*operands())
    assert compiler.operators() == ["bmm", "transpose"]


def norm_inputs(width=32, dtype=torch.float16):
    x1, x2 = randn(2, 3, width, dtype=dtype), randn(2, 3, width, dtype=dtype)
    return x1, x2, randn(width, dtype=dtype)


def norm(x1, x2, gamma):
    y, _, residual = torch_npu.npu_add_rms_norm(x1, x2, gamma, 0.25)
    return y, residual


def smoothed(x1, x2, gamma):
    y, residual = norm(x1, x2, gamma)
    return *torch_npu.npu_dynamic_quant(y, smooth_scales=gamma * 2), residual


def flattened(x1, x2, gamma):
    y, residual = norm(x1, x2, gamma)
    codes, scale = torch_npu.npu_dynamic_quant(y.flatten(0, 1))
    return codes, scale.view(-1, 1), residual + 1


def quantized(x1, x2, gamma, dtype=torch.qint8, zero_dtype=torch.int32, **options):
    y, residual = norm(x1, x2, gamma)
    scales = gamma.float().abs() / 40 + 0.01
    options = {"axis": -1} | options
    return torch_npu.npu_quantize(y, scales, gamma.to(zero_dtype), dtype, **options), residual


def widened(x1, x2, gamma):
    y, residual = norm(x1, x2, gamma)
    rows = y.view(-1, y.shape[-1])
    return rows.float(), rows + 1, y, residual


@pytest.mark.parametrize(
    ("function", "fused", "dynamic"),
    [
        (smoothed, "npu_add_rms_norm_dynamic_quant", False),
        (flattened, "npu_add_rms_norm_dynamic_quant", True),
        (quantized, "npu_add_rms_norm_quant", True),
        (widened, "npu_add_rms_norm_cast", True),
    ],
)
def test_norm_fusions(compiler, function, fused, dynamic):
    inputs = norm_inputs()
    results = compiler(function, dynamic=dynamic)(*inputs)
    assert [name for name in compiler.operators() if name.startswith("npu_")] == [fused]
    for actual, expected in zip(results, function(*inputs), strict=True):
        codes = expected.dtype == torch.int8
        assert_close(actual, expected, rtol=0 if codes else 2e-3, atol=1 if codes else 1e-6)


def test_int4_codes_keep_their_packed_shape(compiler):
    def function(*inputs):
        return torch_npu.npu_dynamic_quant(norm(*inputs)[0].view(6, 32), dst_type=torch.quint4x2)

    inputs = norm_inputs()
    codes, scale = compiler(function)(*inputs)
    assert "npu_add_rms_norm_dynamic_quant" in compiler.operators()
    fused = torch_npu.npu_add_rms_norm_dynamic_quant(*inputs, epsilon=0.25, y_dtype=torch.quint4x2)
    assert_close((codes, scale), (fused[0].view(6, 4), fused[3].view(6)))


def with_rstd(*inputs):
    y, rstd, _ = torch_npu.npu_add_rms_norm(*inputs)
    return torch_npu.npu_dynamic_quant(y), rstd


def smoothed_by_the_residual(*inputs):
    y, residual = norm(*inputs)
    return torch_npu.npu_dynamic_quant(y, smooth_scales=residual[0, 0])


@pytest.mark.parametrize(
    ("function", "width", "obstacle"),
    [
        (with_rstd, 32, "another user: the graph's output"),
        (smoothed_by_the_residual, 32, "needs a result before all arguments are ready"),
        (lambda *x: torch_npu.npu_dynamic_quant(norm(*x)[0].view(2, -1)), 32, "the last dimension"),
        (
            lambda *x: torch_npu.npu_dynamic_quant(norm(*x)[0], quant_mode="pertensor"),
            32,
            "pertens",
        ),
        (quantized, 24, "the last dimension is 24, not a multiple of 16"),
        (lambda *x: quantized(*x, dtype=torch.quint8), 32, "the output is not int8"),
        (lambda *x: quantized(*x, zero_dtype=torch.int8), 32, "must be int32, but got int8"),
    ],
)
def test_near_misses_of_the_norm(capsys, function, width, obstacle):
    text = explain(capsys, function, *norm_inputs(width))
    assert text.startswith("1 graph: 0 fused, 1 near miss\n")
    assert obstacle in text


def quant_operands():
    x1, x2 = (torch.randint(-9, 9, shape, dtype=torch.int8).npu() for shape in ((6, 40), (40, 24)))
    return x1, x2, torch.rand(24).npu() / 20, torch.rand(6).npu()


@pytest.mark.parametrize(
    ("dtype", "approximate", "biased"),
    [(torch.float16, "none", True), (torch.bfloat16, "tanh", False)],
)
def test_quant_matmul_then_gelu(compiler, dtype, approximate, biased):
    def function(x1, x2, scale, pertoken, bias):
        y = torch_npu.npu_quant_matmul(
            x1, x2, scale, pertoken_scale=pertoken, bias=bias, output_dtype=dtype
        )
        return F.gelu(y.view(2, 3, -1), approximate=approximate)

    inputs = *quant_operands(), randn(24, dtype=torch.float32) if biased else None
    eps = torch.finfo(dtype).eps
    assert_close(compiler(function)(*inputs), function(*inputs), rtol=2 * eps, atol=eps / 2)
    assert "npu_quant_matmul_gelu" in compiler.operators()
    assert "gelu" not in compiler.operators()


@pytest.mark.parametrize("form", ["gelu_tanh", "gelu_erf"])
def test_the_fused_gelu_has_the_chips_form(compiler, form, request):
    def function(x1, x2, scale, pertoken):
        options = {"pertoken_scale": pertoken, "output_dtype": torch.float16}
        return F.gelu(torch_npu.npu_quant_matmul(x1, x2, scale, **options))

    if form == "gelu_erf":
        request.getfixturevalue("ascend950")
    compiler(function)(*quant_operands())
    fused = torch.ops.npu.npu_quant_matmul_gelu.default
    (node,) = compiler.graphs[-1].find_nodes(op="call_function", target=fused)
    assert node.kwargs["approximate"] == form


def test_quant_matmul_without_a_token_scale_is_left(capsys):
    def function(x1, x2, scale, _):
        return F.gelu(torch_npu.npu_quant_matmul(x1, x2, scale, output_dtype=torch.float16))

    assert "there is no pertoken_scale" in explain(capsys, function, *quant_operands())


def test_frozen_weights_are_packed_and_still_follow_writes(compiler):
    compiler.config.experimental_config.frozen_parameter = True
    layers = [torch.nn.Linear(64, 48).npu().requires_grad_(False) for _ in range(2)]
    x, other = randn(40, 64, dtype=torch.float32), randn(48, 8, dtype=torch.float32)
    compiled = compiler(lambda layer, x, other: layer(x) @ other)
    for layer in layers:
        for _ in range(2):
            expected = F.linear(x.cpu(), layer.weight.cpu(), layer.bias.cpu()) @ other.cpu()
            assert_close(compiled(layer, x, other).cpu(), expected)
            assert _C.count_packed_copies(layer.weight) == 1
            layer.weight.data.neg_()
        assert torch_npu.get_npu_format(layer.weight) == torch_npu.Format.ND
        layer(x)
        assert _C.count_packed_copies(layer.weight) == 0
    assert _C.count_packed_copies(other) == 0
    assert len(compiler.graphs) == 1


def test_a_frozen_int8_weight(compiler):
    compiler.config.experimental_config.frozen_parameter = True
    x1, x2, scale, _ = quant_operands()
    layer = torch.nn.Module()
    layer.register_buffer("weight", x2.t().contiguous())
    compiled = compiler(lambda x: torch_npu.npu_quant_matmul(x, layer.weight.t(), scale))
    assert torch.equal(compiled(x1), torch_npu.npu_quant_matmul(x1, x2, scale))
    assert _C.count_packed_copies(layer.weight) == 1


def test_weights_are_left_alone_by_default(compiler):
    layer, x = torch.nn.Linear(8, 8).npu(), randn(4, 8, dtype=torch.float32)
    compiler(layer)(x)
    assert _C.count_packed_copies(layer.weight) == 0
