"""Execution order."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter
from typing import TYPE_CHECKING

from optimizer.errors import ModelError

if TYPE_CHECKING:
    from optimizer.graph.ir import Node


def sorted_nodes(members: Collection[Node]) -> list[Node]:
    """Order nodes of one graph by `position`, moving a node forward only to put it before a reader."""
    placed: dict[Node, None] = {}

    def unplaced_producers(node: Node) -> list[Node]:
        values = node.reads() if node.subgraphs else node.inputs
        return [
            producer
            for value in values
            if value is not None
            and (producer := value.producer) is not None
            and producer not in placed
            and producer in members
        ]

    for root in sorted(members, key=attrgetter("position")):
        if not (waiting := unplaced_producers(root)):
            placed[root] = None
            continue
        path = {root: iter(waiting)}
        while path:
            node = next(reversed(path))
            producer = next((candidate for candidate in path[node] if candidate not in placed), None)
            if producer is None:
                placed[path.popitem()[0]] = None
            elif producer in path:
                raise ModelError(f"the graph has a cycle: node '{producer.label}' depends on its own result")
            else:
                path[producer] = iter(unplaced_producers(producer))
    return list(placed)
