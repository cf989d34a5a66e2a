"""Finding the nodes that break a limit of the target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optimizer.graph import Dim, Model, Node
from optimizer.targets.hardware import excess, hardware_obstacles
from optimizer.targets.target import Target


class Violation(NamedTuple):
    node: str
    op: str
    reason: str


def find_violations(model: Model, target: Target) -> list[Violation]:
    """Each limit that a node breaks or is not proven to keep, in execution order, subgraphs included."""
    return [
        Violation(node.label, node.op, reason)
        for node in model.graph.walk()
        if node.op != "Constant"
        for reason in dict.fromkeys(_reasons(node, target))
    ]


def _reasons(node: Node, target: Target) -> Iterator[str]:
    limits = target.limits
    if node.op in limits.forbidden_ops or (limits.allowed_ops is not None and node.op not in limits.allowed_ops):
        yield f"the target has no {node.op}"
        return
    yield from hardware_obstacles(node, target)
    inputs = [value for value in node.inputs if value and value.is_input and value not in value.graph.initializers]
    if limits.max_batch or limits.max_batch_with_state:
        batches = [value.shape[0] for value in inputs if value.shape and len(value.shape) > 1]
        for batch in (*batches, *_rows(node)):
            if target.state and limits.max_batch_with_state:
                yield from excess("its batch, in a model with state,", batch, limits.max_batch_with_state)
            else:
                yield from excess("its batch", batch, limits.max_batch)
    if limits.max_elements:
        for value in (*inputs, *(output for output in node.outputs if output.name)):
            if value.shape is None:
                yield f"the size of '{value.name}' is unknown, and the limit is {limits.max_elements:,} elements"
            else:
                yield from excess(f"the element count of '{value.name}'", math.prod(value.shape), limits.max_elements)


def _rows(node: Node) -> list[Dim]:
    """The batch of a fully connected layer, which a Reshape may have made larger than the model's."""
    if node.op not in ("Gemm", "MatMul") or node.input(0).const is not None or not (shape := node.input(0).shape):
        return []
    return [shape[-1] if node.attr("transA") else math.prod(shape[:-1])]
