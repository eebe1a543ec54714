"""Passes that remove operators that change nothing."""

from typing import Any

from torch.fx import Graph, Node

from foothill._torch.dispatcher import UNSAFE_VIEW
from foothill._torchair.passes import nodes
from foothill._torchair.passes.nodes import aten, value

_IDLE_VIEWS = (*nodes.RESHAPES, aten.expand.default, aten.alias.default, aten.slice.Tensor)
# These read a tensor's storage, not only its elements.
STORAGE_READERS = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
    aten.sym_storage_offset.default,
    aten.sym_stride.int,
    aten.view.dtype,
    aten.view_as_complex.default,
)


def remove_noops(graph: Graph) -> None:
    """Removes views that change nothing, and copies that nobody could tell from their source."""
    for node in list(graph.nodes):
        if node.target not in (*_IDLE_VIEWS, aten.clone.default):
            continue
        source = node.all_input_nodes[0]
        old, new = value(node), value(source)
        if old is None or not nodes.same_view(old, new):
            continue
        if node.target is aten.clone.default:
            removable = _is_needless_copy(node, source)
        else:  # An output must stay a tensor of its own.
            removable = all(user.op != "output" for user in node.users)
        if removable:
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_needless_copy(copy: Node, source: Node) -> bool:
    origin = nodes.base(source)
    producer = origin.all_input_nodes[0] if nodes.is_getitem(origin) else origin
    if not nodes.is_known(producer) or nodes.may_alias(producer):
        return False
    sides = [list(nodes.readers(copy)), list(nodes.readers(origin))]
    if any(nodes.mutates(r) or r.target in STORAGE_READERS for side in sides for r in side):
        return False
    return not all(any(reader.op == "output" for reader in side) for side in sides)


def views_to_reshapes(graph: Graph) -> None:
    """A replacement may change strides, after which a view could fail where a reshape copies."""
    for target in (aten.view.default, UNSAFE_VIEW):
        for node in graph.find_nodes(op="call_function", target=target):
            views = nodes.aliases(node)  # A custom pass may have added a write through one.
            if not any(nodes.mutates(view) and view.args[0] in views for view in views):
                node.target = aten.reshape.default


def merge_equal_views(graph: Graph) -> None:
    """A trace takes a view anew for each operator that reads it, and again to write it back."""
    first: dict[tuple[Any, str], Node] = {}
    for node in list(graph.nodes):
        is_view = nodes.is_view(node) or nodes.is_piece(node)
        # An output must stay a tensor of its own, and a custom pass's write may change a shape.
        if is_view and not any(user.op == "output" or nodes.mutates(user) for user in node.users):
            equal = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if equal is not node:
                node.replace_all_uses_with(equal)
                graph.erase_node(node)


def merge_reshapes(graph: Graph) -> None:
    """Of two reshapes in a row of a contiguous tensor, the second suffices."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        inner = node.all_input_nodes[0]
        if inner.target is aten.reshape.default and len(inner.users) == 1:
            source = inner.all_input_nodes[0]
            if value(source) is not None and nodes.is_contiguous(value(source)):
                node.update_arg(0, source)
                graph.erase_node(inner)
