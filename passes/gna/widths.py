"""Giving every layer inputs of the width that it reads."""

from collections.abc import Callable, Iterator
from functools import partial

from optimizer.graph import Graph, Node
from optimizer.graph.ir import SINK
from optimizer.ops.traits import MEASURES
from optimizer.rewrite import Context, Pass, Patch, graph_rule
from optimizer.targets import Target

from .layers import ALL_POOLS, DIAGONAL_MARK, IDENTITY_MARK, SUMS, Width, is_activation, is_transparent, width


@graph_rule
def narrow_with_identity(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """x = identity(x): an activation, which takes a 32-bit result to the 16 bits that the next layer reads."""

    return _insert(graph, "Identity", IDENTITY_MARK, partial(_too_wide, target=context.target))


@graph_rule
def widen_with_diagonal(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """x = x * 1: a layer, which takes 16-bit data to the 32 bits that an activation or a sum reads."""

    return _insert(graph, "Mul", DIAGONAL_MARK, partial(_too_narrow, target=context.target))


def _too_wide(node: Node, target: Target) -> list[int]:
    """The inputs that have 32 bits and must have 16."""
    if is_transparent(node) or node.op in MEASURES:
        return []
    wide = [index for index, value in enumerate(node.inputs) if value and width(value, target) is Width.WIDE]
    if node.op == SINK:
        state = {output for output, _ in target.state} if node.graph.owner is None else set()
        return [index for index in wide if node.input(index).name in state]
    if node.op in SUMS:
        return [0] if len(wide) == 2 else []
    return [index for index in wide if index or not (is_activation(node) or node.op in ALL_POOLS)]


def _too_narrow(node: Node, target: Target) -> list[int]:
    """The inputs that have 16 bits and must have 32."""
    data = node.inputs[:1] if is_activation(node) else node.inputs if node.op in SUMS else []
    return [0] if data and all(value and width(value, target) is Width.NARROW for value in data) else []


def _insert(graph: Graph, op: str, mark: str, misfits: Callable[[Node], list[int]]) -> Iterator[Patch]:
    """Convert each input that does not fit. Readers of one value share the conversion."""
    converted = {node.input(0): node.output for node in graph.nodes if node.mark == mark}
    for node in (graph.sink, *graph.nodes):
        for index in misfits(node):
            value = node.input(index)
            patch = Patch(graph if node is graph.sink else node, f"for '{value.name}'")
            # A graph output passes its name on to what replaces it, so that has to be new.
            # The engine may have declined the patch that made the last one.
            if value not in converted or not converted[value].uses or node is graph.sink:
                factors = [patch.constant(1, value.dtype)] if op == "Mul" else []
                converted[value] = patch.mark(patch.op(op, value, *factors), mark)
            yield patch.rewire(node, index, converted[value])


INSERT_IDENTITY = Pass(
    name="insert-identity",
    summary="Put an identity activation between a 32-bit result and a layer that reads 16 bits.",
    rules=[narrow_with_identity],
    origin="OpenVINO GNA, insertIdentityLayer",
    helps="On the GNA, where only an activation takes a result back to 16 bits.",
    differences="Looks through Transposes as well as Reshapes. Readers of one value share one identity.",
    example=("y = MatMul(MatMul(x, A), B)", "y = MatMul(Identity(MatMul(x, A)), B)"),
    lowering=True,
)

INSERT_DIAGONAL = Pass(
    name="insert-diagonal",
    summary="Put a Mul by one between 16-bit data and an activation or sum that reads 32 bits.",
    rules=[widen_with_diagonal],
    origin="OpenVINO GNA, insertDiagonalLayer",
    helps="On the GNA, where an activation is the last step of a layer and cannot stand alone.",
    differences="The ones are a single number that broadcasts, so sizes may be dynamic.",
    example=("y = Sigmoid(x)", "y = Sigmoid(Mul(x, 1))"),
    lowering=True,
)
