"""The element types of a standard op's outputs."""

from functools import cache

from onnx import TensorProto

from optimizer.graph.ir import Node
from optimizer.graph.schemas import find_schema

_LIKE_FIRST_INPUT = ("Bernoulli", "EyeLike", "RandomNormalLike", "RandomUniformLike")


def output_dtype(node: Node, index: int) -> int:
    """0 if unknown."""
    fixed, sources = _type_sources(node.op, node.opset, min(index, 4))
    if fixed:
        return fixed
    for position in sources:
        if (value := node.optional_input(position)) is not None and value.dtype:
            return value.dtype
    return 0 if sources else _chosen_dtype(node)


@cache
def _type_sources(op: str, opset: int, index: int) -> tuple[int, tuple[int, ...]]:
    """The only type that the schema allows for an output, or else the inputs that share its type."""
    schema = find_schema(op, opset)
    if schema is None or not schema.outputs:
        return 0, ()
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(formal.types) == 1 and (name := next(iter(formal.types))).startswith("tensor("):
        return TensorProto.DataType.Value(name.removeprefix("tensor(").removesuffix(")").upper()), ()
    return 0, tuple(position for position, each in enumerate(schema.inputs) if each.type_str == formal.type_str)


def _chosen_dtype(node: Node) -> int:
    """A type that an attribute chooses."""
    dtype = 0
    if node.op == "Cast":
        dtype = node.attrs.get("to", 0)
    elif node.op == "ConstantOfShape":
        dtype = node.attrs["value"].dtype if "value" in node.attrs else TensorProto.FLOAT
    elif node.op in _LIKE_FIRST_INPUT:
        dtype = node.attrs.get("dtype") or node.input().dtype
    return dtype if dtype in _KNOWN_DTYPES else 0


_KNOWN_DTYPES = frozenset(TensorProto.DataType.values())
