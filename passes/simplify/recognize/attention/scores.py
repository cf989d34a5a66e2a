"""Reading spelt-out attention on both sides of its Softmax: the scores before it, and the weights after it."""

from dataclasses import dataclass, field, replace

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.traits import RESHAPES

from ...facts import scalar
from ..matching import scaling
from .masks import Mask

LONGEST_CHAIN = 10


@dataclass(frozen=True)
class Scores:
    """`softcap * Tanh(product * scale / softcap)`, or just `product * scale`, under the masks."""

    product: Node
    values: list[Value]
    """From the product to the input of Softmax."""
    scale: float = 1.0
    softcap: float | None = None
    masks: list[Mask] = field(default_factory=list)


def _keeps_rows(node: Node) -> bool:
    """Whether a node only regroups the batch and the heads, or changes between float16 and float32."""
    if node.op not in RESHAPES and node.op != "Cast":
        return False
    source, result = node.input(), node.output
    if node.op == "Cast":
        return {source.dtype, result.dtype} == {TensorProto.FLOAT, TensorProto.FLOAT16}
    return {source.rank, result.rank} <= {3, 4} and known_shape(source)[-2:] == known_shape(result)[-2:]


def read_scores(value: Value, depth: int) -> Scores | None:
    node = value.producer
    if node is None or not depth or value.shape is None:
        return None
    if node.op == "MatMul":
        return Scores(node, [value])
    found = _read_scaled(node, depth - 1) or _read_masked(node, depth - 1)
    return found and replace(found, values=[*found.values, value])


def _read_scaled(node: Node, depth: int) -> Scores | None:
    if _keeps_rows(node):
        return read_scores(node.input(), depth)
    if not (scaled := scaling(node)) or scaled[1] < 0:
        return None
    source, factor = scaled
    tanh = source.made_by("Tanh")
    inner = read_scores(tanh.input() if tanh else source, depth)
    if inner is None or inner.masks or inner.softcap:
        return None
    if tanh:
        return replace(inner, values=[*inner.values, source], scale=inner.scale * factor, softcap=factor)
    return replace(inner, scale=inner.scale * factor)


def _read_masked(node: Node, depth: int) -> Scores | None:
    for index, other in {"Add": ((0, 1), (1, 0)), "Where": ((1, 2), (2, 1))}.get(node.op, ()):
        source = node.input(index)
        fill = scalar(node.input(other), source.rank) if node.op == "Where" else None
        if (node.op == "Add" or fill is not None) and (inner := read_scores(source, depth)):
            if source.dtype != inner.product.output.dtype:
                return None
            value = node.input(other if node.op == "Add" else 0)
            return replace(inner, masks=[*inner.masks, Mask(value, known_shape(source), fill, index == 1)])
    return None


def read_weights(softmax: Node) -> tuple[Node, list[Value], bool] | None:
    """The MatMul that mixes the values, the weights on their way to it, and whether NaN among them is set to zero."""
    weights, is_guarded = [softmax.output], False
    while len(weights) < LONGEST_CHAIN:
        value = weights[-1]
        for reader in (each for each in value.readers if each.graph is softmax.graph):
            if reader.op == "MatMul" and reader.input(0) is value is not reader.input(1):
                return reader, weights, is_guarded
            if _keeps_rows(reader) or _is_guard(reader, value):
                is_guarded |= reader.op == "Where"
                weights.append(reader.output)
                break
        else:
            break
    return None


def _is_guard(node: Node, weights: Value) -> bool:
    if node.op != "Where" or node.input(2) is not weights or scalar(node.input(1), weights.rank) != 0:
        return False
    test = node.input(0).made_by("IsNaN")
    return test is not None and test.input() is weights and test.output.only_reader is node
