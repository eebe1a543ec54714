"""Puts a call of one loop in place of each group of a graph's nodes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from foothill import _C
from foothill._torch.dispatcher import schema_of
from foothill._torchair.loops.assembler import Program, assemble
from foothill._torchair.loops.formulas import GELUS
from foothill._torchair.loops.grouping import Group, find_groups
from foothill._torchair.loops.lowering import constant_of
from foothill._torchair.passes import nodes
from foothill._torchair.passes.nodes import value


def fuse_loops(graph: Graph) -> None:
    # Terms name the nodes of other groups, so none is replaced until every call is in place.
    replacements: dict[Node, Node] = {}
    fused: list[Node] = []
    for group in find_groups(graph):
        members = sorted(group.members())
        if made := _insert_loop(graph, group, members):
            replacements |= made
            fused += members
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    for node in sorted(fused, reverse=True):
        graph.erase_node(node)
    for node in list(graph.nodes):
        if not node.users and constant_of(node) is not None:
            graph.erase_node(node)


def _insert_loop(graph: Graph, group: Group, members: Sequence[Node]) -> dict[Node, Node]:
    """Returns a new node for each member that is needed outside."""
    inside = set(members)
    needed: list[Node] = []
    for node in reversed(members):
        if any(user not in inside for user in node.users):
            needed.insert(0, node)
            if node in group.views:
                inside.remove(node)
    outputs = [node for node in needed if node not in group.views]
    if not outputs:
        return {}
    program = assemble(
        {node: group.results[node] for node in members if node in group.results}, outputs
    )
    sources = dict.fromkeys(source for node in members for source in node.all_input_nodes)
    constants = [source for source in sources if constant_of(source) is not None]
    passed = {*members, *constants, *program.tensors, *program.numbers}
    others = [source for source in sources if source not in passed]
    arguments = tuple(program.tensors), tuple(program.numbers), tuple(others)
    separately = _subgraph([*constants, *members], sum(arguments, ()), outputs)

    made: dict[Node, Node] = {}
    with graph.inserting_before(max([*group.operators, *group.views]).next):
        call = graph.call_function(_caller(_loop(program, group), separately), arguments)
        for index, node in enumerate(outputs):
            made[node] = graph.call_function(operator.getitem, (call, index))
        for view in (node for node in needed if node in group.views):
            made[view] = graph.node_copy(view, lambda source: made.get(source, source))
    return made


def _loop(program: Program, group: Group) -> _C.FusedLoop:
    def reader(tensor: Node) -> str:
        return schema_of(min(tensor.users.keys() & set(group.operators)).target).name

    inputs = [(value(each).dtype, value(each).dim(), reader(each)) for each in program.tensors]
    forms = [
        nodes.arguments(node)["approximate"] for node in group.operators if node.target in GELUS
    ]
    exact_gelu = _C.follows_pytorch() if "none" in forms else None
    return _C.FusedLoop(program.instructions, inputs, program.outputs, exact_gelu)


def _subgraph(body: Sequence[Node], parameters: Sequence[Any], outputs: Sequence[Node]) -> Graph:
    graph = Graph()
    copies = {given: graph.placeholder(f"input{i}") for i, given in enumerate(parameters)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return graph


def _caller(loop: _C.FusedLoop, separately: Graph) -> Callable[..., Any]:
    """Runs the loop. For tensors that it does not accept, runs its operators one by one."""
    run = loop.run
    forward = functools.cache(lambda: GraphModule({}, separately).forward)

    def fused_loop(
        tensors: tuple[Any, ...], numbers: tuple[Any, ...], others: tuple[Any, ...]
    ) -> Any:
        return run(tensors, numbers) or forward()(*tensors, *numbers, *others)

    return fused_loop
