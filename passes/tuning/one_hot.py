"""A product with a one-hot vector picks a row."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, known_integer
from optimizer.graph.tensor import WIDE_FLOATS
from optimizer.ops.traits import ELEMENTWISE
from optimizer.rewrite import Pass, Patch, require, require_no_step_after, rule

_MOST_FOLLOWERS = 32
_INDICES = (TensorProto.INT32, TensorProto.INT64)


class _OneHot(NamedTuple):
    indices: Value
    has_unit_axis: bool
    """Whether the indices end in an axis of size 1, which the one-hot axis takes the place of."""
    wraps: bool
    """Whether a negative index counts from the end."""


@rule("MatMul")
def gather_instead_of_one_hot(product: Node) -> Patch | None:
    """f(one_hot(i) @ W) = Gather(f(W), i) for elementwise f, with a row of zeros in W for any i out of range."""
    matrix = product.input(1)
    if matrix.const is None or matrix.rank != 2 or matrix.dtype not in WIDE_FLOATS:
        return None
    rows, width = matrix.const.shape
    if not (rows and (found := _one_hot(product.input(0), rows))):
        return None
    require(np.isfinite(weights := matrix.const.array()).all(), "a weight that is not finite spoils every result")
    require(matrix.only_reader, f"'{matrix.name}' is shared with another node")
    followers = _followers(product.output)
    result = followers[-1].output if followers else product.output
    require_no_step_after(result)
    patch = Patch(result.producer or product)
    tables = {product.output: patch.constant(np.vstack([weights, np.zeros(width, weights.dtype)]))}
    for node in followers:  # constant folding computes them
        inputs = [value and (tables.get(value) or _as_row(patch, value)) for value in node.inputs]
        tables[node.output] = patch.copy(node, inputs).output
    index = patch.op("Squeeze", found.indices, axes=[-1]) if found.has_unit_axis else found.indices
    low, high = (patch.constant(bound, index.dtype) for bound in (-rows - 1 if found.wraps else -1, rows))
    is_inside = patch.op("And", patch.op("Greater", index, low), patch.op("Less", index, high))
    if found.wraps:
        is_negative = patch.op("Less", index, patch.constant(0, index.dtype))
        index = patch.op("Where", is_negative, patch.op("Add", index, high), index)
    return patch.replace(result, patch.op("Gather", tables[result], patch.op("Where", is_inside, index, high)))


def _one_hot(vectors: Value, depth: int) -> _OneHot | None:
    cast = vectors.made_by("Cast")
    source = cast.input() if cast else vectors
    if (node := source.made_by("OneHot")) and node.opset >= 11 and node.input().dtype in _INDICES:
        is_plain = known_integer(node.input(1)) == depth and constant_array(node.input(2)).tolist() == [0, 1]
        is_last = node.attr("axis") in (-1, node.input().rank)
        return _OneHot(node.input(), False, True) if is_plain and is_last else None
    if not (node := source.made_by("Equal")) or node.opset < 11:
        return None
    for indices, classes in (node.reads(), node.reads()[::-1]):
        fits = indices.shape and indices.shape[-1] == 1 and indices.rank == source.rank and indices.dtype in _INDICES
        if fits and classes.const is not None and classes.const.shape[-1:] == (depth,) == (classes.const.size,):
            return _OneHot(indices, True, False) if (classes.const.array() == np.arange(depth)).all() else None
    return None


def _followers(start: Value) -> list[Node]:
    """The most elementwise nodes that read only `start`, each other and rows of constants, and end in one value."""
    values, nodes, best = {start: None}, list[Node](), 0
    while len(nodes) < _MOST_FOLLOWERS:
        readers = [reader for value in values for reader in value.readers if reader not in nodes]
        if not (node := next((each for each in readers if _stays_in_its_row(each, values, start)), None)):
            break
        nodes.append(node)
        if all(reader is node for reader in readers) and node.output.dtype == start.dtype:
            best = len(nodes)
        values[node.output] = None
    return nodes[:best]


def _stays_in_its_row(node: Node, values: dict[Value, None], start: Value) -> bool:
    if node.op not in ELEMENTWISE or node.graph is not start.graph or node.output.shape != start.shape:
        return False
    others = [value.const for value in node.reads() if value not in values]
    return start.shape is not None and all(each and set(each.shape[:-1]) <= {1} for each in others)


def _as_row(patch: Patch, value: Value) -> Value:
    assert value.const is not None
    return patch.constant(value.const.reshaped(value.const.shape[-1:]))


ONE_HOT_TO_GATHER = Pass(
    name="one-hot-to-gather",
    summary="Turn a one-hot vector times a matrix, and the elementwise ops after it, into a Gather from a table.",
    rules=[gather_instead_of_one_hot],
    helps="On models from JAX and TensorFlow that embed bytes or classes with a product.",
    example=("y = Gelu(MatMul(Cast(Equal(i, [0, 1, 2, ...])), W) + B)", "y = Gather(Gelu(W + B), i)"),
)
