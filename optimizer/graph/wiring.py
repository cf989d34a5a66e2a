"""Walking a graph whose edges are given by a function, so that past states of it can be walked too."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from optimizer.graph.ir import Graph, Node, Value

Wiring: TypeAlias = Callable[[Node], Sequence[Value | None]]
"""The inputs of a node."""

T = TypeVar("T")


def as_it_is(node: Node) -> Sequence[Value | None]:
    return node.inputs


def as_it_was(node: Node) -> Sequence[Value | None]:
    return node.first_inputs


def in_dependency_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they need, each after what it needs."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            order += path[-1:]
            del path[-1:]
    return order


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
