"""The nodes that onnxruntime gets wrong when two sizes share a name and differ."""

from collections.abc import Container

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.proto.functions import FunctionKey, callee_key
from optimizer.graph.proto.size_names import declared_names
from optimizer.ops.traits import LAYOUT_OPS

_KEEP_FLOAT16 = LAYOUT_OPS | {"Concat", "Expand", "Gather", "Slice", "Split"}


def copies_to_float32(node: Node, port: Value) -> bool:
    """Such copies take their names from the inputs, whatever is declared for the float16 tensors they stand for."""
    if not port.is_input or TensorProto.FLOAT16 not in (port.dtype, *(value.dtype for value in node.outputs)):
        return False
    if node.op in _KEEP_FLOAT16:
        return not node.output.is_output and any(x.producer and x.dtype == TensorProto.FLOAT16 for x in node.reads())
    return "::" not in node.op and node.op != "Attention"


def trusts_names(reader: Node, functions: Container[FunctionKey]) -> bool:
    add = reader.output.only_reader if reader.op == "MatMul" else reader
    return callee_key(reader.proto) in functions or (add is not None and add.op == "Add" and _is_fused_by_name(add))


def _is_fused_by_name(add: Node) -> bool:
    """Into a Gemm or a SkipLayerNormalization, neither of which broadcasts as an Add does."""
    products = [value.made_by("MatMul") if value.rank == 2 else None for value in add.reads()]
    sides = [product.reads() if product else [value] for product, value in zip(products, add.reads(), strict=True)]
    left, right = ({name for value in side for name in declared_names(value) if name} for side in sides)
    is_normalized = any(reader.op in ("LayerNormalization", "ReduceMean") for reader in add.output.readers)
    is_fused = any(products) or (is_normalized and add.input(0).rank == add.input(1).rank == 3)
    return is_fused and add.input(0).shape != add.input(1).shape and not left.isdisjoint(right)
