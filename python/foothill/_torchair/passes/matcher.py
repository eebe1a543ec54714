"""Finds chains of operators and replaces them, or records the condition that was not met.

Inductor's matcher, which serves users' patterns, cannot say why a chain did not match, and it
overlooks keyword arguments that a pattern does not name.
"""

import heapq
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from foothill._torch import fx
from foothill._torch.dispatcher import OpOverload
from foothill._torch.symbolic_shapes import free_symbols, guard_or_false
from foothill._torchair.passes import nodes
from foothill._torchair.passes.nodes import value
from foothill._torchair.passes.simplify import STORAGE_READERS


class Miss(Exception):
    """The condition that stopped a fusion."""


def require(condition: bool | torch.SymBool, otherwise: str) -> None:
    """A condition on symbolic sizes becomes a guard, so other sizes compile again."""
    if not guard_or_false(condition):
        raise Miss(otherwise)


@dataclass(frozen=True)
class Finding:
    """A rewrite that was made or, if there is an obstacle, nearly made."""

    what: str
    where: str
    obstacle: str | None = None


@dataclass(frozen=True)
class Fusion:
    """The first result of `producer`, reshaped any number of times, goes into a `consumer`."""

    name: str
    producer: str
    consumers: tuple[str, ...]
    rewrite: Callable[["Site"], None]
    # Whether a consumer is close enough to count as a near miss.
    concerns: Callable[[Node], bool] = lambda consumer: True


class Site:
    """One place where a fusion's operators occur. The graph keeps its meaning until `commit`."""

    def __init__(self, producer: Node, path: Sequence[Node], consumer: Node) -> None:
        self.producer = producer
        self.consumer = consumer
        self.views = [node for node in path if not nodes.is_getitem(node)]
        self._chain = [producer, *path, consumer]
        self._added: list[Node] = []
        self._replaced: dict[Node, Node] = {}
        self._new_values: dict[Node, Any] = {}

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Adds a call, as early as its arguments allow. An operator's refusal is a miss."""
        try:
            result = self._evaluate(target, args, kwargs)
        except RuntimeError as refusal:
            raise Miss(str(refusal).splitlines()[0]) from refusal
        return self.call_yielding(result, target, *args, **kwargs)

    def call_yielding(self, result: Any, target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Adds a call whose fake result is known."""
        inputs = [self.producer]
        map_arg((args, kwargs), inputs.append)
        with self.producer.graph.inserting_after(max(inputs)):
            node = self.producer.graph.call_function(target, args, kwargs)
        for key in ("stack_trace", "stream_label", "custom", "nn_module_stack"):
            if key in self.consumer.meta:
                node.meta[key] = self.consumer.meta[key]
        node.meta["val"] = result
        self._added.append(node)
        return node

    def results(self, call: Node) -> list[Node]:
        return [self.call(operator.getitem, call, i) for i in range(len(value(call)))]

    def reshaped(self, node: Node) -> Node:
        """`node` in the shape that the views gave the producer's result."""
        if not self.views:
            return node
        return self.call(nodes.aten.reshape.default, node, self.views[-1].args[1])

    def replace(self, old: Node, new: Node) -> None:
        was, now = value(old), value(new)
        require(was.dtype == now.dtype, f"the result would be {now.dtype}, not {was.dtype}")
        self._replaced[old] = new

    def replace_results(self, call: Node, new: Sequence[Node | None]) -> None:
        """None stands for a result that the fused operator does not give."""
        for user in call.users:
            if nodes.is_getitem(user) and (replacement := new[user.args[1]]):  # type: ignore[index]
                self.replace(user, replacement)

    def adopt_layout(self, new: Node) -> bool:
        """Replaces the consumer by `new`, unless its other strides would show or cost a copy."""
        changed = {self.consumer: value(new)}
        pending = (
            [] if nodes.same_layout(value(self.consumer), value(new)) else [*self.consumer.users]
        )
        heapq.heapify(pending)
        while pending:
            node = heapq.heappop(pending)
            if node in changed:
                continue
            if _depends_on_layout(node) or not _is_traced(node):
                return False
            try:
                result = self._evaluate(node.target, node.args, node.kwargs, changed)
            except (RuntimeError, ValueError):  # Such as a view that these strides do not allow.
                return False
            if not nodes.same_layout(result, value(node)):
                changed[node] = result
                for user in node.users:
                    heapq.heappush(pending, user)
        self._new_values = changed
        self.replace(self.consumer, new)
        return True

    def check_setting(self, can_guard: bool) -> None:
        device = value(self._chain[-2]).device
        require(device.type == "npu", f"it runs on {device}")
        streams = {node.meta.get("stream_label"): None for node in self._chain}
        names = " and ".join("the default" if s is None else repr(s) for s in streams)
        require(len(streams) == 1, f"it crosses streams: {names}")
        node = self.producer
        while node is not self.consumer:
            require(not nodes.mutates(node), f"{node.target} writes to a tensor in between")
            node = node.next
        require(
            can_guard or not any(free_symbols(value(n)) for n in self.producer.all_input_nodes),
            "its sizes are symbolic, and a backward graph cannot guard them",
        )

    def commit(self) -> None:
        self._check_unused(self.producer)
        for old, new in self._replaced.items():
            for user in old.users:
                if user < new and (user not in self._chain or self._has_outside_user(user)):
                    raise Miss(f"{_describe(user)} needs a result before all arguments are ready")
        for node, result in self._new_values.items():
            node.meta["val"] = result
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new)
        getitems = [u for node in self._chain for u in node.users if nodes.is_getitem(u)]
        absorbed = [node for node in self.producer.all_input_nodes if nodes.base(node) is not node]
        _erase_unused({*absorbed, *self._chain, *getitems, *self._added})

    def abandon(self) -> None:
        _erase_unused(set(self._added))

    def _has_outside_user(self, node: Node) -> bool:
        return node not in self._replaced and any(
            user not in self._chain or self._has_outside_user(user)
            for user in node.users
            if user not in self._replaced
        )

    def _check_unused(self, node: Node) -> None:
        """Nothing may need the producer once the replacements are made."""
        if node in self._replaced:
            return
        for user in node.users:
            if user not in self._chain and not nodes.is_getitem(user):
                raise Miss(f"an intermediate value has another user: {_describe(user)}")
            self._check_unused(user)

    def _evaluate(
        self, target: Any, args: Any, kwargs: Any, changed: dict[Node, Any] | None = None
    ) -> Any:
        args, kwargs = map_arg((args, kwargs), lambda n: (changed or {}).get(n, value(n)))
        with fx.tracing_like(value(self._chain[-2])):
            return target(*args, **kwargs)


def _depends_on_layout(node: Node) -> bool:
    if nodes.is_getitem(node) or node.target in nodes.RESHAPES:
        return False
    return (
        not nodes.is_known(node)  # The output too: the caller may take a view of it.
        or nodes.mutates(node)
        or node.target in STORAGE_READERS
        or torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    )


def _describe(node: Node) -> str:
    if node.op == "output":
        return "the graph's output (it is returned, or saved for the backward pass)"
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    return f"{name} at {nodes.user_line(node).partition(': ')[0]}"


def _erase_unused(candidates: set[Node]) -> None:
    for node in sorted(candidates, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def _calls(node: Node, name: str) -> bool:
    return isinstance(node.target, OpOverload) and node.target.name() == name


def _is_traced(node: Node) -> bool:
    """A custom pass may have added nodes without fake results."""
    return all(value(each) is not None for each in (node, *node.all_input_nodes))


def _site_ending_at(consumer: Node, fusion: Fusion) -> Site | None:
    if not any(_calls(consumer, name) for name in fusion.consumers):
        return None
    path: list[Node] = []
    node = consumer.all_input_nodes[0]
    while node.target in nodes.RESHAPES or (nodes.is_getitem(node) and node.args[1] == 0):
        path.insert(0, node)
        node = node.all_input_nodes[0]
    if not _calls(node, fusion.producer):
        return None
    involved = (node, *node.users, *path, consumer)
    traced = all(_is_traced(each) for each in involved if each.op != "output")
    return Site(node, path, consumer) if traced and fusion.concerns(consumer) else None


def apply_fusions(graph: Graph, fusions: Sequence[Fusion], can_guard: bool) -> list[Finding]:
    findings = []
    for node in list(graph.nodes):
        for fusion in fusions:
            site = None if fx.is_erased(node) else _site_ending_at(node, fusion)
            if site is None:
                continue
            where, obstacle = nodes.user_line(node), None
            try:
                site.check_setting(can_guard)
                fusion.rewrite(site)
                site.commit()
            except Miss as miss:
                site.abandon()
                obstacle = str(miss)
            findings.append(Finding(fusion.name, where, obstacle))
    return findings
