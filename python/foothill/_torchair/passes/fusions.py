"""The built-in fusions.

Each states its own conditions. The matcher adds those that all share: one stream, no other user of
an intermediate value, an unchanged dtype, and arguments that the fused operator accepts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from foothill import _C
from foothill._torch.dispatcher import TO_COPY, schema_of
from foothill._torch.symbolic_shapes import guard_or_false, statically_known_true
from foothill._torchair.passes import nodes
from foothill._torchair.passes.matcher import Fusion, Site, require
from foothill._torchair.passes.nodes import arguments, aten, npu, value

FUSIONS: list[Fusion] = []

_Rewrite = Callable[[Site], None]
_NORM = "npu::npu_add_rms_norm"
_MAX_SIZE = 65535
_INT8_CODES = (1, 12, 258)  # torch.int8, torch.qint8, and CANN's number for int8.


def _fuses(name: str, producer: str, *consumers: str, **more: Any) -> Callable[[_Rewrite], None]:
    return lambda rewrite: FUSIONS.append(Fusion(name, producer, consumers, rewrite, **more))


def _require_defaults(node: Node, *names: str) -> None:
    given = arguments(node)
    for argument in schema_of(node.target).arguments:
        if argument.name in names:
            require(given[argument.name] == argument.default_value, f"{argument.name} is set")


def _require_same_rows(site: Site) -> None:
    before, after = value(site.producer)[0], value(site.consumer.all_input_nodes[0])
    same = after.dim() > 0 and statically_known_true(before.shape[-1] == after.shape[-1])
    require(same, f"a view changes the last dimension: {list(before.shape)} to {list(after.shape)}")


def _permutation(node: Node) -> list[int] | None:
    """The order in which a transpose or permute leaves the dimensions."""
    if node.target not in (aten.transpose.int, aten.permute.default):
        return None
    given, order = arguments(node), list(range(value(node).dim()))
    if node.target is aten.permute.default:
        return [order[dim] for dim in given["dims"]]
    if order:
        first, second = given["dim0"], given["dim1"]
        order[first], order[second] = order[second], order[first]
    return order


@_fuses("npu_transpose_batchmatmul", "aten::bmm", "aten::transpose.int", "aten::permute")
def _bmm_then_transpose(site: Site) -> None:
    x1, x2 = arguments(site.producer).values()
    product, (batch, k, n) = value(site.producer), value(x2).shape
    for view in map(value, site.views):
        shapes = f"{list(product.shape)} to {list(view.shape)}"
        require(nodes.same_shape(view, product), f"a view changes the shape: {shapes}")
    order = _permutation(site.consumer)
    require(order == [1, 0, 2], f"the dimensions are ordered {order}, not [1, 0, 2]")
    require(
        product.dtype in (torch.float16, torch.bfloat16, torch.float32),
        f"the dtype is {product.dtype}, not float16, bfloat16 or float32",
    )
    require(k % 128 == 0, f"K is {k}, not a multiple of 128")
    require(n % 128 == 0, f"N is {n}, not a multiple of 128")
    require(k <= _MAX_SIZE, f"K is {k}, above {_MAX_SIZE}")

    options = {}
    same_stream = x1.meta.get("stream_label") == site.producer.meta.get("stream_label")
    if _permutation(x1) == [1, 0, 2] and same_stream and guard_or_false(batch * k <= _MAX_SIZE):
        x1, options = x1.args[0], {"perm_x1": [1, 0, 2]}
    fused = npu.npu_transpose_batchmatmul.default
    if not site.adopt_layout(site.call(fused, x1, x2, **options)):
        # Split once for each matrix, the result lies in memory as bmm's did.
        count = batch if isinstance(batch, int) else site.call(aten.sym_size.int, x2, 0)
        split = site.call_yielding(product, fused, x1, x2, **options, batch_split_factor=count)
        site.replace(site.consumer, site.call(aten.transpose.int, split, 0, 1))


@_fuses("npu_add_rms_norm_dynamic_quant", _NORM, "npu::npu_dynamic_quant")
def _norm_then_dynamic_quant(site: Site) -> None:
    x1, x2, gamma, epsilon = arguments(site.producer).values()
    quant = arguments(site.consumer)
    require(quant["quant_mode"] == "pertoken", f"quant_mode is {quant['quant_mode']!r}")
    _require_defaults(site.consumer, "group_index", "dst_type_max")
    _require_same_rows(site)
    fused = site.call(
        npu.npu_add_rms_norm_dynamic_quant.default,
        *(x1, x2, gamma),
        smooth_scale1=quant["smooth_scales"],
        epsilon=epsilon,
        output_mask=[True, False],
        y_dtype=quant["dst_type"],
    )
    codes, _, residual, scale, _ = site.results(fused)
    if site.views:
        *rows, width = arguments(site.views[-1]).popitem()[1]
        if value(codes).dtype == torch.int32:  # Packed int4.
            width = int(value(codes).shape[-1])
        codes = site.call(aten.reshape.default, codes, [*rows, width])
        scale = site.call(aten.reshape.default, scale, rows)
    site.replace_results(site.producer, [None, None, residual])
    site.replace_results(site.consumer, [codes, scale])


@_fuses("npu_add_rms_norm_quant", _NORM, "npu::npu_quantize")
def _norm_then_quantize(site: Site) -> None:
    x1, x2, gamma, epsilon = arguments(site.producer).values()
    y, scales, zero_points, dtype, axis, div_mode = arguments(site.consumer).values()
    x, width = value(x1), value(x1).shape[-1]
    require(
        x.dtype in (torch.float16, torch.bfloat16), f"the dtype is {x.dtype}, not a 16-bit float"
    )
    require(div_mode, "div_mode is False")
    require(axis in (-1, value(y).dim() - 1), f"axis is {axis}, not the last")
    require(dtype in _INT8_CODES, "the output is not int8")
    require(width % 16 == 0, f"the last dimension is {width}, not a multiple of 16 (32 bytes)")
    _require_same_rows(site)
    fused = npu.npu_add_rms_norm_quant.default
    codes, _, residual = site.results(
        site.call(fused, x1, x2, gamma, scales, zero_points, epsilon=epsilon)
    )
    site.replace_results(site.producer, [None, None, residual])
    site.replace(site.consumer, site.reshaped(codes))


def _only_widens(cast: Node) -> bool:
    changes = {name for name, given in cast.kwargs.items() if given is not None}
    before, after = value(cast.all_input_nodes[0]), value(cast)
    if before.device != after.device or "memory_format" in changes:
        return False
    return before.dtype != after.dtype == torch.float32


@_fuses("npu_add_rms_norm_cast", _NORM, TO_COPY.name(), concerns=_only_widens)
def _norm_then_cast(site: Site) -> None:
    fused = site.call(npu.npu_add_rms_norm_cast.default, *arguments(site.producer).values())
    wide, *usual = site.results(fused)
    site.replace_results(site.producer, usual)
    site.replace(site.consumer, site.reshaped(wide))


@_fuses("npu_quant_matmul_gelu", "npu::npu_quant_matmul", "aten::gelu")
def _quant_matmul_then_gelu(site: Site) -> None:
    given, product = arguments(site.producer), value(site.producer)
    require(given["pertoken_scale"] is not None, "there is no pertoken_scale")
    _require_defaults(site.producer, "offset", "group_sizes", "y_scale")
    _require_defaults(site.producer, "x1_dtype", "x2_dtype", "scale_dtype", "pertoken_scale_dtype")
    bias = given["bias"]
    if bias is None and product.dtype == torch.bfloat16 != value(given["scale"]).dtype:
        # The fused operator has no output_dtype: it gives bfloat16 if the bias is bfloat16.
        width = site.call(aten.sym_size.int, given["x2"], -1)
        bias = site.call(aten.zeros.default, [width], dtype=product.dtype, device=product.device)
    erf = arguments(site.consumer)["approximate"] == "none" and _C.follows_pytorch()
    fused = site.call(
        npu.npu_quant_matmul_gelu.default,
        *(given[name] for name in ("x1", "x2", "pertoken_scale", "scale")),
        bias=bias,
        approximate="gelu_erf" if erf else "gelu_tanh",
    )
    site.replace(site.consumer, site.reshaped(fused))
