"""How a question about a graph says that it has no proven answer."""

from optimizer.graph.ir import Node


class Refusal(Exception):
    """A pattern matched, but a condition of its rewrite cannot be proven. The node is left as it is."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node


class Contradiction(Refusal):
    """A node cannot run on the shapes that it is given."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
