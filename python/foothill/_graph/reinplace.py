"""Undoes functionalisation where it is costly: a new token would copy a whole cache twice."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._ops import OpOverload
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from foothill._graph import nodes
from foothill._graph.nodes import aten, value
from foothill._graph.simplify import STORAGE_READERS

# What functionalisation makes of a write to a view, and that view.
_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# Views of all of a tensor's elements.
_REARRANGEMENTS = (
    *nodes.RESHAPES,
    *(aten.alias.default, aten.detach.default, aten.permute.default, aten.t.default),
    *(aten.transpose.int, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim),
    aten.squeeze.dims,
)
_BY_NAME = auto_functionalize.auto_functionalized
_BY_BASE = auto_functionalize.auto_functionalized_v2


@dataclasses.dataclass
class _Update:
    """`result` is `before` with new values, which `call` can write into the memory of `before`."""

    result: Node
    call: Node
    before: Node
    apply: Callable[[], None]
    # For a scatter whose part is made where it belongs: the updates that make it.
    inner: "list[_Update] | None" = None


def reinplace(graph: Graph) -> None:
    writes = [
        (write, updates)
        for write in graph.find_nodes(op="call_function", target=aten.copy_.default)
        if (updates := _updates_of_input(write))
    ]
    for write, updates in writes:
        for update in updates:
            update.apply()
        _replace(write, write.args[0])
    for node in list(graph.nodes):
        if (update := _custom_update(node)) and _writes_a_dead_temporary(update):
            update.apply()
    for node in reversed(graph.nodes):
        if not node.users and (nodes.is_selection(node) or nodes.is_view(node)):
            graph.erase_node(node)


def _updates_of_input(write: Node) -> list[_Update]:
    """The updates from an input to the value that `write` stores in it, if all can be in place."""
    target, final = write.args[:2]
    if not (isinstance(target, Node) and isinstance(final, Node) and target.op == "placeholder"):
        return []
    if value(target) is None or any(reader.op == "output" for reader in nodes.readers(final)):
        return []
    for nests in (True, False):
        updates = _chain(target, final, value(target), nests)
        if updates and _overwrites_nothing_needed(target, updates, write):
            return updates
    return []


def _chain(start: Node, end: Node, region: torch.Tensor, nests: bool) -> list[_Update]:
    """The updates that make `end`, in order, if it can lie in `region`, a view of `start`."""
    path: list[Node | _Update] = []
    while end is not start:
        if update := _update(end, nests):
            path.insert(0, update)
            end = update.before
        elif nodes.is_view(end) or (nodes.is_selection(end) and end.args[0].target in _SPLITS):  # type: ignore[union-attr]
            path.insert(0, end)
            end = end.all_input_nodes[0]
        else:
            return []

    updates: list[_Update] = []
    layout = value(start)
    for step in path:
        if isinstance(step, _Update):
            if not updates and not _covers(layout, region):
                return []
            # Its inner views were traced on these strides, and could be copies on others.
            if step.inner and not nodes.same_layout(value(step.before), layout):
                return []
            updates += [*(step.inner or []), step]
        elif not updates or (
            step.target in _REARRANGEMENTS and nodes.same_layout(value(step.args[0]), layout)
        ):
            layout = value(step)
        else:
            return []
    return updates if nodes.same_layout(layout, region) else []


def _covers(view: torch.Tensor, region: torch.Tensor) -> bool:
    """With the same strides at the end of the chain, the two then have the same elements."""
    return statically_known_true(view.storage_offset() == region.storage_offset())


def _overwrites_nothing_needed(root: Node, updates: list[_Update], write: Node) -> bool:
    """Whether each older value of the memory has had its last reader before each update."""
    no_readers = {write} | {update.call for update in updates if update.inner}
    older = nodes.aliases(root) - nodes.aliases(write)
    for update in updates:
        if not update.inner:
            readers = {user for node in older for user in node.users} - no_readers
            if any(reader > update.call for reader in readers) or _reads_twice(update, older):
                return False
        newer = nodes.aliases(update.result)
        if any(user.target in STORAGE_READERS for node in newer for user in node.users):
            return False
        older |= newer
    return True


def _reads_twice(update: _Update, memory: set[Node]) -> bool:
    operands: list[Node] = []
    map_arg((update.call.args, update.call.kwargs), operands.append)
    return sum(operand in memory for operand in operands) > 1


def _writes_a_dead_temporary(update: _Update) -> bool:
    root = nodes.base(update.before)
    producer = root.all_input_nodes[0] if nodes.is_selection(root) else root
    if not nodes.is_known(producer) or nodes.may_alias(producer):
        return False
    memory = nodes.aliases(root) - nodes.aliases(update.call)
    later = {user for node in memory for user in node.users if user > update.call}
    return not later and not _reads_twice(update, memory)


def _update(node: Node, nests: bool) -> _Update | None:
    if node.target in _SCATTERS:
        return _scatter_update(node, nests)
    if not isinstance(node.target, OpOverload):
        return _custom_update(node)
    in_place, before = _in_place_form(node.target), node.args[0] if node.args else None
    if in_place is None or not isinstance(before, Node):
        return None
    old, new = value(before), value(node)
    if not (
        isinstance(old, torch.Tensor) and old.dtype == new.dtype and nodes.same_shape(old, new)
    ):
        return None
    if old.device != new.device:
        return None
    return _Update(node, node, before, lambda: setattr(node, "target", in_place))


@functools.cache
def _in_place_form(operator: OpOverload) -> OpOverload | None:
    packet = getattr(aten, f"{operator._opname}_", None)
    if operator.namespace != "aten" or operator.is_view or packet is None:
        return None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return None

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in overload._schema.arguments]

    forms = (getattr(packet, name) for name in packet.overloads())
    return next(
        (
            form
            for form in forms
            if signature(form) == signature(operator) and torch.Tag.inplace_view not in form.tags
        ),
        None,
    )


def _scatter_update(node: Node, nests: bool) -> _Update:
    whole, part = node.all_input_nodes[0], node.args[1]
    view, where = _SCATTERS[node.target], node.args[2:]
    assert isinstance(part, Node)
    if nests:
        with value(whole).fake_mode:
            region = view(value(whole), *map_arg(where, value), **map_arg(node.kwargs, value))
        if inner := _chain(whole, part, region, nests):
            return _Update(node, node, whole, lambda: _replace(node, node.args[0]), inner)

    def copy_part() -> None:
        with node.graph.inserting_before(node):
            target = node.graph.call_function(view, (node.args[0], *where), node.kwargs)
            node.graph.call_function(aten.copy_.default, (target, node.args[1]))
        _replace(node, node.args[0])

    return _Update(node, node, whole, copy_part)


def _custom_update(node: Node) -> _Update | None:
    """PyTorch runs an operator that writes its arguments on copies, which follow its results."""
    if not nodes.is_selection(node):
        return None
    call: Any
    call, index = node.args  # type: ignore[assignment]
    forms: Any = _BY_BASE, auto_functionalize.auto_functionalized_v2_dense
    if call.target in forms and isinstance(call.args[0], OpOverload):
        written = dict(enumerate(call.kwargs.get("_all_bases", [])))
        option = "_only_clone_these_bases"
    elif call.target in (forms := (_BY_NAME, auto_functionalize.auto_functionalized_dense)):
        names, _ = auto_functionalize.get_mutable_args(call.args[0])
        written = {name: call.kwargs[name] for name in names}
        option = "_only_clone_these_tensors"
    else:
        return None
    position = index - max(1, len(call.args[0]._schema.returns))  # type: ignore[operator]
    if not 0 <= position < len(written):
        return None
    key, before = list(written.items())[position]

    def spare_the_copy() -> None:
        call.target = forms[1]
        copied = call.kwargs.get(option, written)
        call.update_kwarg(option, tuple(other for other in copied if other != key))

    return _Update(node, call, before, spare_the_copy) if isinstance(before, Node) else None


def _replace(node: Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
