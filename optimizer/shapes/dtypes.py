"""The element types of a node's outputs."""

from functools import cache

from onnx import TensorProto

from optimizer.graph.ir import Node
from optimizer.graph.schemas import STANDARDIZED, allowed_types, find_schema, is_standard
from optimizer.graph.tensor import DTYPES
from optimizer.ops.registry import OPS


def output_dtype(node: Node, index: int) -> int:
    """0 if unknown."""
    fixed, sources = _type_sources(node.op, node.opset, min(index, 4))
    if fixed:
        return fixed
    for position in sources:
        if (value := node.optional_input(position)) is not None and value.dtype:
            return value.dtype
    return 0 if sources else _entry_dtype(node, index)


@cache
def _type_sources(op: str, opset: int, index: int) -> tuple[int, tuple[int, ...]]:
    """The only type that the schema allows for an output, or else the inputs that share its type."""
    schema = find_schema(op, max(opset, STANDARDIZED.get(op, 0)))
    if schema is None or not schema.outputs:
        return 0, ()
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    name, *others = allowed_types(schema, formal.type_str)
    if not others and name.startswith("tensor("):
        return TensorProto.DataType.Value(name.removeprefix("tensor(").removesuffix(")").upper()), ()
    return 0, tuple(position for position, each in enumerate(schema.inputs) if each.type_str == formal.type_str)


def _entry_dtype(node: Node, index: int) -> int:
    if (rule := OPS[node.op].dtype) is None:
        return 0 if is_standard(node.proto.op_type, node.proto.domain) else node.input().dtype
    dtype = chosen[index] if isinstance(chosen := rule(node), list) else chosen
    return dtype if dtype in DTYPES else 0
