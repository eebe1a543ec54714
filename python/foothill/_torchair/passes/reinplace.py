"""Undoes functionalisation where it is costly: a new token would copy a whole cache twice."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from foothill._torch import aot_autograd
from foothill._torch.dispatcher import OpOverload, schema_of
from foothill._torchair.passes import nodes
from foothill._torchair.passes.nodes import aten, value
from foothill._torchair.passes.simplify import STORAGE_READERS, merge_equal_views

# What functionalisation makes of a write to a view, and that view.
_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
# Views of all of a tensor's elements.
_REARRANGEMENTS = (
    *nodes.RESHAPES,
    *(aten.alias.default, aten.detach.default, aten.permute.default, aten.t.default),
    *(aten.transpose.int, aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim),
    aten.squeeze.dims,
)


@dataclasses.dataclass
class _Update:
    """`result` is `before` with new values, which `call` can write into the memory of `before`."""

    result: Node
    call: Node
    before: Node
    apply: Callable[[], None]
    # For a scatter whose part is made where it belongs: the updates that make it.
    inner: "list[_Update]" = dataclasses.field(default_factory=list)
    # Copies around `call` that then go.
    spared: frozenset[Node] = frozenset()


def reinplace(graph: Graph) -> None:
    stores = graph.find_nodes(op="call_function", target=aten.copy_.default)
    if stores:
        merge_equal_views(graph)
    writes = [(write, updates) for write in stores if (updates := _updates_of_input(write))]
    for write, updates in writes:
        for update in updates:
            update.apply()
        _replace(write, write.args[0])
    for node in list(graph.nodes):
        if (custom := _custom_update(node)) and _writes_a_dead_temporary(custom):
            custom.apply()
    for node in graph.find_nodes(op="call_function", target=aten.copy.default):
        _spare_the_storage(node)
    for node in reversed(graph.nodes):
        if not node.users and (nodes.is_getitem(node) or nodes.is_view(node)):
            graph.erase_node(node)


def _updates_of_input(write: Node) -> list[_Update]:
    """The updates from an input to the value that `write` stores in it, if all can be in place."""
    target, final = write.args[:2]
    if not (isinstance(target, Node) and isinstance(final, Node) and target.op == "placeholder"):
        return []
    if value(target) is None or any(reader.op == "output" for reader in nodes.readers(final)):
        return []
    functional: set[Node] = set()
    while updates := _chain(target, value(target), final, value(target), functional):
        early = _too_early(target, updates, write)
        if early is None:
            break
        functional.add(early.result)
    return updates


def _chain(
    start: Node, home: Any, end: Node, region: torch.Tensor, functional: set[Node]
) -> list[_Update]:
    """The updates that make `end` of `start`, in order, if they can all be made within `region`.

    `home` is the fake tensor in which `start` lies, and `region` a view of it. The nodes in
    `functional` must stay so.
    """
    path: list[Node | _Update] = []
    while end is not start:
        if end not in functional and (update := _update(end)):
            path.insert(0, update)
            end = update.before
        elif nodes.is_view(end) or nodes.is_piece(end):
            path.insert(0, end)
            end = end.all_input_nodes[0]
        else:
            return []

    updates: list[_Update] = []
    for step in path:
        if isinstance(step, _Update):
            if step.call.target in _SCATTERS:
                _make_part_in_place(step, home, functional)
            updates += [*step.inner, step]
        # After a write, a narrower view would mean that the write went beyond the region.
        elif (updates and step.target not in _REARRANGEMENTS) or (
            home := _viewed(home, step)
        ) is None:
            return []
    return updates if nodes.same_view(home, region) else []


def _viewed(home: Any, view: Node) -> Any:
    """The view, taken of `home`. None if on those strides it might be a copy, or mean another."""
    if nodes.is_getitem(view):
        return home[view.args[1]]
    if view.target in nodes.RESHAPES:
        is_as_traced = nodes.same_layout(home, value(view.all_input_nodes[0]))
        return _call_fake(aten.view.default, home, view.args[1:], {}) if is_as_traced else None
    if view.target in STORAGE_READERS:
        return None
    return _call_fake(view.target, home, view.args[1:], view.kwargs)


def _call_fake(operator: Any, fake: Any, args: Any, kwargs: Any) -> Any:
    with fake.fake_mode:
        return operator(fake, *map_arg(args, value), **map_arg(kwargs, value))


def _make_part_in_place(update: _Update, home: torch.Tensor, functional: set[Node]) -> None:
    scatter, part = update.call, update.call.args[1]
    assert isinstance(part, Node)
    region = _call_fake(_SCATTERS[scatter.target], home, scatter.args[2:], scatter.kwargs)
    update.inner = _chain(update.before, home, part, region, functional)
    if update.inner:
        update.apply = lambda: _replace(scatter, scatter.args[0])


def _too_early(root: Node, updates: list[_Update], write: Node) -> _Update | None:
    """The first update that would overwrite a value that is still to be read."""
    no_readers = {write} | {update.call for update in updates if update.inner}
    no_readers = no_readers.union(*(update.spared for update in updates))
    older = nodes.aliases(root) - nodes.aliases(write)
    for update in updates:
        if not update.inner:
            readers = {user for node in older for user in node.users} - no_readers
            if any(reader > update.call for reader in readers) or _reads_twice(update, older):
                return update
        newer = nodes.aliases(update.result)
        if any(user.target in STORAGE_READERS for node in newer for user in node.users):
            return update
        older |= newer
    return None


def _reads_twice(update: _Update, memory: set[Node]) -> bool:
    operands: list[Node] = []
    map_arg((update.call.args, update.call.kwargs), operands.append)
    return sum(operand in memory or operand in update.spared for operand in operands) > 1


def _writes_a_dead_temporary(update: _Update) -> bool:
    root = nodes.base(update.before)
    producer = root.all_input_nodes[0] if nodes.is_getitem(root) else root
    if not nodes.is_known(producer) or nodes.may_alias(producer):
        return False
    memory = nodes.aliases(root) - nodes.aliases(update.call)
    later = {user for node in memory for user in node.users if user > update.call}
    return not later and not _reads_twice(update, memory)


def _update(node: Node) -> _Update | None:
    if not isinstance(node.target, OpOverload):
        return _custom_update(node)
    before = node.args[0] if node.args else None
    if not isinstance(before, Node):
        return None
    if node.target in _SCATTERS:
        return _Update(node, node, before, lambda: _copy_part(node))
    if node.target is aten.copy.default and (update := _update_of_a_clone(node)):
        return update
    in_place, old, new = _in_place_form(node.target), value(before), value(node)
    if in_place is None or not isinstance(old, torch.Tensor) or not nodes.same_shape(old, new):
        return None
    if (old.dtype, old.device) != (new.dtype, new.device):
        return None
    return _Update(node, node, before, lambda: setattr(node, "target", in_place))


def _update_of_a_clone(copy: Node) -> _Update | None:
    """A permuted tensor is traced as cloned, updated and copied back: see _torch/fake_tensor.py."""
    view, source = copy.args[:2]
    if not (isinstance(view, Node) and isinstance(source, Node) and len(source.users) == 1):
        return None
    if not nodes.is_known(source) or source.target in _SCATTERS or not (inner := _update(source)):
        return None
    clone = inner.before
    if inner.spared:
        return None
    if clone.target is not aten.clone.default or clone.args[0] is not view or len(clone.users) > 1:
        return None

    def update_the_view() -> None:
        inner.apply()
        _replace(clone, clone.args[0])
        _replace(copy, source)

    return _Update(copy, source, view, update_the_view, spared=frozenset((clone, copy)))


@functools.cache
def _in_place_form(operator: OpOverload) -> OpOverload | None:
    packet = getattr(aten, f"{operator.overloadpacket.__name__}_", None)
    if operator.namespace != "aten" or operator.is_view or packet is None:
        return None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return None

    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(overload).arguments]

    forms = (getattr(packet, name) for name in packet.overloads())
    return next(
        (
            form
            for form in forms
            if signature(form) == signature(operator) and torch.Tag.inplace_view not in form.tags
        ),
        None,
    )


def _copy_part(scatter: Node) -> None:
    whole, part, *where = scatter.args
    graph = scatter.graph
    with graph.inserting_before(scatter):
        view = graph.call_function(_SCATTERS[scatter.target], (whole, *where), scatter.kwargs)
        graph.call_function(aten.copy_.default, (view, part))
    _replace(scatter, whole)


def _spare_the_storage(copy: Node) -> None:
    """A functional copy into a view begins by cloning all of that view's storage."""
    if any(reader.target in STORAGE_READERS for reader in nodes.readers(copy)):
        return
    with copy.graph.inserting_before(copy):
        copy.update_arg(0, copy.graph.call_function(aten.empty_like.default, copy.args[:1]))
    copy.target = aten.copy_.default


def _custom_update(node: Node) -> _Update | None:
    """PyTorch runs an operator that writes its arguments on copies, which follow its results."""
    if not nodes.is_getitem(node):
        return None
    call: Any = node.args[0]
    index: Any = node.args[1]
    if not (written := aot_autograd.copied_arguments(call)):
        return None
    position = index - max(1, len(schema_of(call.args[0]).returns))
    if not 0 <= position < len(written):
        return None
    key, before = list(written.items())[position]
    if not isinstance(before, Node):
        return None
    return _Update(node, call, before, lambda: aot_autograd.spare_copy(call, key))


def _replace(node: Node, replacement: Any) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)
