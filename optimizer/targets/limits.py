"""Finding the nodes that break a limit of the target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from optimizer.graph import Dim, Model, Node, Value
from optimizer.graph.proto.functions import FunctionKey, callee_key, function_key
from optimizer.targets.hardware import excess, hardware_obstacles
from optimizer.targets.objections import lacks
from optimizer.targets.target import Limits, Target


class Violation(NamedTuple):
    node: str
    op: str
    reason: str


def find_violations(model: Model, target: Target) -> list[Violation]:
    """Each limit that a node breaks or is not proven to keep, in execution order, subgraphs included."""
    functions = set(map(function_key, model.header.functions)) if target.limits != Limits() else set()
    return [
        Violation(node.label, node.op, reason)
        for node in model.graph.walk()
        if node.op != "Constant"
        for reason in dict.fromkeys(_reasons(node, target, functions))
    ]


def _reasons(node: Node, target: Target, functions: set[FunctionKey]) -> Iterator[str]:
    lacking = lacks(node, target)
    yield from lacking.values()
    if node.op in lacking:
        return
    if functions and callee_key(node.proto) in functions:
        yield "it calls a function, whose nodes are not checked; run inline-functions first"
    yield from hardware_obstacles(node, target)
    inputs = [value for value in node.inputs if value and value.is_input and value not in value.graph.initializers]
    yield from _size_reasons(node, inputs, target)


def _size_reasons(node: Node, inputs: list[Value], target: Target) -> Iterator[str]:
    """`inputs` are those of the graph that the node reads."""
    limits = target.limits
    if limits.fixed_shapes:  # named where a size starts to be dynamic, not at every node after it
        is_source = all(value.static_shape is not None for value in node.reads())
        for value in (*inputs, *(output for output in node.outputs if is_source and output.uses)):
            if value.static_shape is None:
                yield f"the shape of '{value.name}' is not fixed" + "; pass --input-shape" * value.is_input
    if limits.max_batch or limits.max_batch_with_state:
        batches = [value.shape[0] for value in inputs if value.shape and len(value.shape) > 1]
        unranked = [value for value in (*inputs, *_row_source(node)) if value.shape is None]
        yield from (f"the batch of '{value.name}' is unknown, and the target limits it" for value in unranked)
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


def _row_source(node: Node) -> list[Value]:
    return [node.input(0)] if node.op in ("Gemm", "MatMul") and node.input(0).const is None else []


def _rows(node: Node) -> list[Dim]:
    """The batch of a fully connected layer, which a Reshape may have made larger than the model's."""
    if not _row_source(node) or not (shape := node.input(0).shape):
        return []
    return [shape[-1] if node.attr("transA") else math.prod(shape[:-1])]
