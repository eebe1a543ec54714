"""Every form of PyTorch's products, against float64."""

import pytest
import torch
from float_products import check, every_dtype, on_the_chosen_gemm, random, without_pytorchs_gemm
from releases import needs

from foothill import allow_hazards

# The shapes of the factors, and of the result.
ADDING = {
    "addmm": [(37, 75), (75, 43), (37, 43)],
    "addmv": [(37, 75), (75,), (37,)],
    "addbmm": [(3, 9, 40), (3, 40, 35), (9, 35)],
    "baddbmm": [(3, 9, 40), (3, 40, 35), (3, 9, 35)],
}
PLAIN = [
    ("mm", (37, 75), (75, 43)),
    ("mm", (300, 530), (530, 3)),
    ("mm", (70, 2), (2, 90)),
    ("bmm", (3, 9, 40), (3, 40, 35)),
    ("bmm", (5, 70, 64), (5, 64, 1)),
    ("mv", (37, 75), (75,)),
    ("dot", (1031,), (1031,)),
    ("vdot", (19,), (19,)),
]


def operands(shapes, dtype):
    host = [random(*shape, dtype=dtype) for shape in shapes]
    return [t.npu() for t in host], [t.double() for t in host]


def outs_like(expected, dtype):
    """One to be resized, a dense one, one with gaps between rows, and one with gaps in them."""
    wide = torch.zeros(*expected.shape, 2, dtype=dtype).npu()
    yield from (wide.new_empty(0), wide[..., 0].clone(), wide[..., 0])
    if expected.dim() > 1:
        yield wide.flatten(-2)[..., : expected.size(-1)]
        yield wide[..., 0].mT.contiguous().mT


@every_dtype
@pytest.mark.parametrize(("name", "left", "right"), PLAIN)
def test_plain_products_and_their_out_forms(tier, dtype, name, left, right):
    function = getattr(torch, name)
    factors, exact = operands([left, right], dtype)
    expected = function(*exact)
    with on_the_chosen_gemm(tier, dtype):
        check(function(*factors), expected, dtype)
        for out in outs_like(expected, dtype):
            assert function(*factors, out=out) is out
            check(out, expected, dtype)


@every_dtype
@pytest.mark.parametrize("name", ADDING)
def test_an_addend_is_scaled_and_broadcast(tier, dtype, name):
    function, factors = getattr(torch, name), {"alpha": -0.3, "beta": 1.7}
    (a, b, c), (a64, b64, c64) = operands(ADDING[name], dtype)
    expected = function(c64, a64, b64, **factors)
    for view in [
        lambda c: c,
        lambda c: c[0],
        lambda c: c[:1],
        lambda c: c[..., :1],
        lambda c: c.flatten()[3],
        lambda c: c.transpose(0, -1).contiguous().transpose(0, -1),
    ]:
        with on_the_chosen_gemm(tier, dtype):
            result = function(view(c), a, b, **factors)
        check(result, function(view(c64), a64, b64, **factors), dtype)
    with on_the_chosen_gemm(tier, dtype):
        for out in outs_like(expected, dtype):
            check(function(c, a, b, **factors, out=out), expected, dtype)
            assert getattr(out.copy_(c), f"{name}_")(a, b, **factors) is out
            check(out, expected, dtype)


@every_dtype
@pytest.mark.parametrize("name", ADDING)
def test_a_beta_of_zero_ignores_nan(dtype, name):
    (a, b, c), (a64, b64, c64) = operands(ADDING[name], dtype)
    expected = getattr(torch, name)(c64, a64, b64, beta=0)
    check(getattr(c.fill_(torch.nan), f"{name}_")(a, b, beta=0), expected, dtype)


@pytest.mark.parametrize("name", ADDING)
def test_the_result_is_rounded_once(name):
    """The product alone overflows float16."""
    a, b, c = (torch.full(shape, 64.0).half().npu() for shape in ADDING[name])
    depth = a.size(-1) * (a.size(0) if name == "addbmm" else 1)
    assert (getattr(torch, name)(c, a, b, beta=1 - 64 * depth) == 64).all()


@every_dtype
def test_one_weight_serves_a_batch_with_any_addend(dtype):
    (a, b, c), (a64, b64, c64) = operands(ADDING["baddbmm"], dtype)
    for view in (lambda c: c, lambda c: c[0], lambda c: c[:, :1], lambda c: c[0, 0]):
        result = torch.baddbmm(view(c), a, b[:1].expand_as(b))
        check(result, view(c64) + a64 @ b64[0], dtype)


@every_dtype
def test_out_may_overlap_an_input(dtype):
    n = 300  # Deeper than one block, so that the factors are read again after a write.
    (a, b, rows), (a64, b64, rows64) = operands([(n, n), (n, n), (n + 1, n)], dtype)
    for index in (0, 1):
        factors = [a.clone(), b.clone()]
        check(torch.mm(*factors, out=factors[index]), a64 @ b64, dtype)
    check(torch.addmm(rows[:-1], a, b, out=rows[1:]), rows64[:-1] + a64 @ b64, dtype)
    check(a.addmm_(a, a), a64 + a64 @ a64, dtype)


def test_an_out_of_another_shape_is_resized_with_a_warning():
    x, out = torch.ones(4, 16).half().npu(), torch.ones(3).half().npu()
    with pytest.warns(UserWarning, match="resized"):
        torch.mm(x, x.T, out=out)
    assert out.tolist() == [[16] * 4] * 4


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.addmm(x, x, x.T),
        lambda x: x[:1, :4].addmm_(x, x.T),
        lambda x: torch.addmv(x[0], x, x[0]),
        lambda x: torch.dot(x[0], x[:, 0]),
        lambda x: torch.baddbmm(x[:, :4], x.expand(2, 4, 16), x.T.expand(3, 16, 4)),
        lambda x: torch.addbmm(x[:, :4], x, x.T),
        lambda x: torch.mm(x, x.T, out=x.new_empty(4, 4, dtype=torch.int64)),
        lambda x: torch.addmm(x[:, :4], x, x.T, alpha=1j),
    ],
)
def test_errors_are_pytorchs(call):
    x = torch.ones(4, 16)
    with pytest.raises((RuntimeError, IndexError)) as on_cpu:
        call(x)
    with pytest.raises(on_cpu.type) as on_npu, allow_hazards():
        call(x.npu())
    assert str(on_npu.value) == str(on_cpu.value)


def test_int_mm_is_exact(tier):
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(37, 75), (75, 43)])
    a[0], b[:, 0] = -128, -128
    with allow_hazards(), without_pytorchs_gemm():
        result = torch._int_mm(a.npu(), b.npu())
    assert result.dtype == torch.int32 and torch.equal(result.cpu().long(), a.long() @ b.long())


has_grouped_mm = needs("2.8", "_grouped_mm")
ENDS = [8, 8, 48, 56]
CUTS = [slice(*ends) for ends in zip([0, *ENDS[:-1]], ENDS, strict=True)]
GROUPED = {
    "rows": (
        [(56, 40), (4, 40, 24)],
        lambda a, b: torch.cat([a[c] @ b[i] for i, c in enumerate(CUTS)]),
    ),
    "columns": (
        [(4, 9, 40), (40, 56)],
        lambda a, b: torch.cat([a[i] @ b[:, c] for i, c in enumerate(CUTS)], 1),
    ),
    "depth": ([(24, 56), (56, 40)], lambda a, b: torch.stack([a[:, c] @ b[c] for c in CUTS])),
}


@has_grouped_mm
@every_dtype
@pytest.mark.parametrize("cut", GROUPED)
def test_grouped_mm(tier, dtype, cut):
    shapes, definition = GROUPED[cut]
    (a, b), exact = operands(shapes, dtype)
    offs = torch.tensor(ENDS, dtype=torch.int32).npu()
    for right in (b, b.mT.contiguous().mT):
        with without_pytorchs_gemm():
            result = torch._grouped_mm(a, right, offs)
        check(result, definition(*exact), dtype)


@has_grouped_mm
def test_grouped_mm_marks_the_rows_that_no_group_covers():
    a, b = torch.ones(12, 16).half().npu(), torch.ones(2, 5, 16).half().npu().mT
    out = torch._grouped_mm(a, b, torch.tensor([3, 7], dtype=torch.int32).npu())
    assert (out[:7] == 16).all() and out[7:].isnan().all() and out.stride() == (8, 1)
    with pytest.raises(RuntimeError):
        torch._grouped_mm(a, b, torch.tensor([3], dtype=torch.int32).npu())
