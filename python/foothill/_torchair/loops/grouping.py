"""Finds the sets of nodes that can each be one loop.

A loop runs where its last node stood. So it grows only until something outside it reads one of its
values, or until a node might write to memory.
"""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from foothill._torch.symbolic_shapes import statically_known_true, sym_eq
from foothill._torchair.loops.lowering import Lowered, lower
from foothill._torchair.loops.terms import Result
from foothill._torchair.passes import nodes

# Beyond this, a loop's registers would crowd each other out of L1.
_MAX_NODES = 128


@dataclasses.dataclass(eq=False)
class Group:
    rows: tuple[Any, ...]
    operators: list[Node] = dataclasses.field(default_factory=list)
    # Views of its values. Any that is needed outside is taken after the loop.
    views: set[Node] = dataclasses.field(default_factory=set)
    results: dict[Node, Result] = dataclasses.field(default_factory=dict)
    final: set[Node] = dataclasses.field(default_factory=set)

    def members(self) -> set[Node]:
        return {*self.operators, *self.views, *self.results}

    def can_give(self, node: Node, rows: tuple[Any, ...]) -> bool:
        is_at_hand = node in self.results and node not in self.final
        return is_at_hand and statically_known_true(sym_eq(self.rows, rows))


def find_groups(graph: Graph) -> list[Group]:
    """Those of more than one operator. One alone has a kernel of its own."""
    finder = _Finder()
    for node in graph.nodes:
        finder.visit(node)
    groups = [group for group in finder.closed if len(group.operators) > 1]
    taken = set().union(*(group.members() for group in groups))
    for group in groups:
        _adopt_slices(group, taken)
    return groups


def _adopt_slices(group: Group, taken: set[Node]) -> None:
    """A part of a tensor that the loop loads anyway need not be loaded again."""
    operators = set(group.operators)
    sources = {source for node in operators for source in node.all_input_nodes}
    inputs = sources - group.members()
    for part in inputs - taken:
        is_part = part.target is nodes.aten.slice.Tensor and part.args[0] in inputs
        if is_part and operators.issuperset(part.users) and (lowered := lower(part)):
            group.views.add(part)
            group.results |= lowered.results


class _Finder:
    def __init__(self) -> None:
        self.closed: list[Group] = []
        self._open: dict[Node, Group] = {}

    def visit(self, node: Node) -> None:
        if node in self._open or node.op in ("placeholder", "get_attr"):
            return
        if nodes.is_view(node) or nodes.is_getitem(node):
            self._visit_view(node)
        elif lowered := lower(node):
            self._join(node, lowered)
        else:
            for source in node.all_input_nodes if _only_reads(node) else list(self._open):
                self._close(source)

    def _visit_view(self, view: Node) -> None:
        base, *others = view.all_input_nodes
        for other in others:
            self._close(other)
        if group := self._open.get(base):
            group.views.add(view)
            self._open[view] = group
            if (lowered := lower(view)) and group.can_give(base, lowered.rows):
                group.results |= lowered.results

    def _join(self, node: Node, lowered: Lowered) -> None:
        for source in node.all_input_nodes:
            if (group := self._open.get(source)) and not group.can_give(source, lowered.rows):
                self._close(source)
        joined = Group(lowered.rows)
        for source in node.all_input_nodes:
            group = self._open.get(source, joined)
            if group is joined:
                continue
            joined.operators += group.operators
            joined.views |= group.views
            joined.results |= group.results
            joined.final |= group.final
            self._open.update(dict.fromkeys(group.members(), joined))
        joined.operators.append(node)
        joined.results |= lowered.results
        joined.final |= lowered.final
        self._open.update(dict.fromkeys((node, *lowered.results), joined))
        if len(joined.operators) >= _MAX_NODES:
            self._close(node)

    def _close(self, member: Node) -> None:
        if group := self._open.get(member):
            self.closed.append(group)
            for each in group.members():
                del self._open[each]


def _only_reads(node: Node) -> bool:
    if isinstance(nodes.value(node), torch.SymInt | torch.SymFloat | torch.SymBool):
        return True
    return nodes.is_known(node) and not nodes.mutates(node)
