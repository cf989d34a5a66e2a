"""Sums that onnxruntime fuses into an op that does not broadcast, because their operands' sizes have one name.

Inner tensors are declared with other names. Inputs and outputs have to keep theirs.
"""

from optimizer.graph import Node, Value
from optimizer.graph.namesakes import declared_names
from optimizer.rewrite import Patch, rule
from passes.simplify.facts import FLOATS


@rule("Add")
def sum_namesakes(add: Node) -> Patch | None:
    """a + b = Sum(a, b), which onnxruntime leaves alone, where only their names say that the two have one shape."""
    left, right = add.input(0), add.input(1)
    if left.shape == right.shape or left.rank != right.rank or left.dtype not in FLOATS or add.opset < 8:
        return None
    if not (_becomes_a_bias(left, right) or _becomes_a_bias(right, left) or _becomes_a_skip(add)):
        return None
    patch = Patch(add)
    return patch.replace(add.output, patch.op("Sum", left, right, name=add.name))


def _becomes_a_bias(product: Value, other: Value) -> bool:
    """Of a Gemm."""
    matmul = product.made_by("MatMul")
    if matmul is None or product.rank != 2 or product.only_reader is None:
        return False
    rows, columns = declared_names(matmul.input(0))[:1], declared_names(matmul.input(1))[1:]
    return any(name and [name] == given for name, given in zip(declared_names(other), (rows, columns), strict=False))


def _becomes_a_skip(add: Node) -> bool:
    """Of a SkipLayerNormalization."""
    left, right = map(declared_names, add.reads())
    is_normalized = any(reader.op in ("LayerNormalization", "ReduceMean") for reader in add.output.readers)
    return is_normalized and len(left) == 3 and any(left) and left == right
