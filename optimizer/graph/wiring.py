"""Walking a graph whose edges are given by a function, so that past states of it can be walked too."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from optimizer.graph.ir import Graph, Node, Value
from optimizer.graph.order import in_dependency_order

Wiring: TypeAlias = Callable[[Node], Sequence[Value | None]]
"""The inputs of a node."""


def as_it_is(node: Node) -> Sequence[Value | None]:
    return node.inputs


def as_it_was(node: Node) -> Sequence[Value | None]:
    return node.first_inputs


def reads(node: Node, wiring: Wiring) -> list[Value]:
    """The node's inputs, then the outer values that its subgraphs capture."""
    values = [value for value in wiring(node) if value is not None]
    for body in node.subgraphs:
        values += [value for _, used in _body_with_reads(body, wiring) for value in used if value.graph is not body]
    return values


def body_nodes(body: Graph, wiring: Wiring) -> list[Node]:
    """The nodes that a subgraph's outputs need, in execution order."""
    return [node for node, _ in _body_with_reads(body, wiring)[:-1]]


def _body_with_reads(body: Graph, wiring: Wiring) -> list[tuple[Node, list[Value]]]:
    used: dict[Node, list[Value]] = {}

    def producers(node: Node) -> list[Node]:
        used[node] = reads(node, wiring)
        return [value.producer for value in used[node] if value.producer and value.graph is body and not value.const]

    return [(node, used[node]) for node in in_dependency_order([body.sink], producers)]
