"""How a question about a graph says that it has no proven answer."""

from optimizer.graph.ir import Node


class Refusal(Exception):
    """A pattern matched, but a condition of its rewrite cannot be proven. The node is left as it is."""

    op: str | None = None
    """The op that the rewrite would bring in, if that is what stands in its way."""

    def __init__(self, reason: str, node: Node | None = None, flag: str = "", opset: int | None = None) -> None:
        """`flag` is the option that would lift the refusal, and `opset` the value that it needs if it is --opset."""
        self.node, self.flag, self.opset = node, "--opset" if opset else flag, opset
        remedy = f"--opset {opset}" if opset else "--input-shape or --dim" if flag == "--input-shape" else flag
        self.reason = f"{reason}; pass {remedy}" if remedy else reason
        super().__init__(self.reason)

    def about(self, op: str) -> "Refusal":
        self.op = op
        return self

    def at(self, node: Node | None) -> "Refusal":
        self.node = node
        return self


class Contradiction(Refusal):
    """A node cannot run on the shapes that it is given."""


def require(condition: object, reason: str, flag: str = "", opset: int | None = None) -> None:
    if not condition:
        raise Refusal(reason, None, flag, opset)
