"""Passes that remove work: operators that change nothing, and copies of a whole input."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from foothill._graph import nodes
from foothill._graph.nodes import aten, value

_IDLE_VIEWS = (*nodes.RESHAPES, aten.expand.default, aten.alias.default, aten.slice.Tensor)
# What functionalisation makes of a write to a view, and that view.
_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_IN_PLACE: dict[Any, Any] = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.masked_fill.Scalar: aten.masked_fill_.Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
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
        if old is None or not nodes.same_layout(old, new):
            continue
        if not statically_known_true(old.storage_offset() == new.storage_offset()):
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
    producer = origin.all_input_nodes[0] if nodes.is_selection(origin) else origin
    if not nodes.is_known(producer) or nodes.may_alias(producer):
        return False
    sides = [list(nodes.readers(copy)), list(nodes.readers(origin))]
    if any(nodes.mutates(r) or r.target in STORAGE_READERS for side in sides for r in side):
        return False
    return not all(any(reader.op == "output" for reader in side) for side in sides)


def views_to_reshapes(graph: Graph) -> None:
    """A replacement may change strides, after which a view could fail where a reshape copies."""
    for target in (aten.view.default, aten._unsafe_view.default):
        for node in graph.find_nodes(op="call_function", target=target):
            views = nodes.aliases(node)  # A custom pass may have added a write through one.
            if not any(nodes.mutates(view) and view.args[0] in views for view in views):
                node.target = aten.reshape.default


def update_inputs_in_place(graph: Graph) -> None:
    """Undoes functionalisation where it is costly: a new token would copy a whole cache twice."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target = write.args[0]
        steps = _in_place_steps(write)
        if not steps:
            continue
        for step in steps:
            if step.target in _IN_PLACE:
                step.target = _IN_PLACE[step.target]
                continue
            whole, part, *where = step.args
            with graph.inserting_before(step):
                view = graph.call_function(_SCATTERS[step.target], (whole, *where), step.kwargs)
                graph.call_function(aten.copy_.default, (view, part))
            step.replace_all_uses_with(whole)  # type: ignore[arg-type]
            graph.erase_node(step)
        write.replace_all_uses_with(target)
        graph.erase_node(write)


def _in_place_steps(write: Node) -> list[Node]:
    """The updates from an input to the value that `write` stores in it, if all can be in place."""
    target, step = write.args[:2]
    if not (isinstance(target, Node) and isinstance(step, Node) and target.op == "placeholder"):
        return []
    if value(target) is None or any(reader.op == "output" for reader in nodes.readers(step)):
        return []
    steps: list[Node] = []
    while step is not target:
        if step.target not in _IN_PLACE and step.target not in _SCATTERS:
            return []
        before, *operands = step.all_input_nodes
        overwritten = nodes.aliases(before) - nodes.aliases(write)
        readers = {user for alias in overwritten for user in alias.users} - {write}
        if (
            before is not step.args[0]
            or not nodes.same_layout(value(step), value(target))
            or not overwritten.isdisjoint(operands)
            or torch.utils._pytree.tree_any(lambda argument: argument is before, step.args[1:])  # noqa: B023
            or any(reader > step for reader in readers)
        ):
            return []
        steps.insert(0, step)
        step = before
    return steps
