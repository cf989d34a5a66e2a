"""Finding nodes that cannot run on the shapes that they get."""

from optimizer.graph.ir import Graph, Model, Node
from optimizer.graph.refusal import Contradiction
from optimizer.ops.elements import numbers
from optimizer.ops.registry import OPS


def taken_branch(node: Node) -> Graph | None:
    """The branch of an If whose condition is known."""
    condition = numbers(node.input())
    return node.attrs["then_branch" if condition[0] else "else_branch"] if condition else None


def find_contradiction(model: Model) -> str | None:
    """Describe the first node that is certain to run and cannot work on the shapes that it gets."""
    return contradiction_in(model.graph)


def contradiction_in(graph: Graph) -> str | None:
    for node in graph.nodes:
        try:
            if rule := OPS[node.op].shape:
                rule(node)
            elif node.op == "If" and (branch := taken_branch(node)) and (found := contradiction_in(branch)):
                return found
        except Contradiction as contradiction:
            return f"the {node.op} node '{node.label}' cannot run: {contradiction}"
        except Exception:  # unknown inputs, or a fault that is not one of shapes
            continue
    return None
