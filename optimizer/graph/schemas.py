"""What onnx's op schemas say, cached."""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast

from onnx import AttributeProto, TensorProto, defs

from optimizer.graph.attributes import decode_attribute
from optimizer.graph.blobs import BlobTable

STANDARD_DOMAINS = ("", "ai.onnx")
STANDARDIZED = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""Ops that onnxruntime had in the standard domain before the standard took them over with the same meaning."""


@cache
def find_schema(op_type: str, opset: int, domain: str = "") -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):  # TypeError: an opset beyond 32 bits
        return None


def revision(op_type: str, opsets: Mapping[str, int], domain: str = "") -> int | None:
    """The opset that gave the op the meaning which it has under these imports. None if they lack it."""
    domain = plain_domain(domain)
    schema = find_schema(op_type, opsets.get(domain, 0), domain)
    return schema.since_version if schema else None


def plain_domain(domain: str) -> str:
    return "" if domain in STANDARD_DOMAINS else domain


@cache
def is_standard(op_type: str, domain: str = "") -> bool:
    """Whether some opset has the op. TensorRT's plugins and some of onnxruntime's own ops use the default domain."""
    return defs.has(op_type, plain_domain(domain))


@cache
def attribute_types(op_type: str, opset: int) -> dict[str, int]:
    schema = find_schema(op_type, opset)
    return {name: int(cast(int, attribute.type)) for name, attribute in schema.attributes.items()} if schema else {}


@cache
def attribute_defaults(op_type: str, opset: int) -> dict[str, Any]:
    schema = find_schema(op_type, max(opset, STANDARDIZED.get(op_type, 0)))
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()} if schema else {}
    return {name: decode_attribute(default, BlobTable()) for name, default in defaults.items() if default.type}


@cache
def may_have_subgraphs(op_type: str, opset: int) -> bool:
    kinds = attribute_types(op_type, opset).values()
    return find_schema(op_type, opset) is None or AttributeProto.GRAPH in kinds or AttributeProto.GRAPHS in kinds


@cache
def accepts_dtype(op_type: str, opset: int, index: int, dtype: int) -> bool:
    """Whether a standard op takes a tensor of this type as input `index`."""
    schema = find_schema(op_type, opset)
    if schema is None or not schema.inputs:
        return False
    return tensor_type(dtype) in allowed_types(schema, schema.inputs[min(index, len(schema.inputs) - 1)].type_str)


@cache
def allowed_types(schema: defs.OpSchema, variable: str) -> set[str]:
    """The types that a variable such as `T` stands for. In onnx 1.20, asking a parameter for them raises."""
    constraints = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return set(constraints.get(variable, [variable]))


def tensor_type(dtype: int) -> str | None:
    return f"tensor({TensorProto.DataType.Name(dtype).lower()})" if dtype else None
