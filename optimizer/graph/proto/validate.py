"""The checks that rules rely on. They are narrower than onnx's checker, which models that run well can fail."""

import math
from functools import cache

from onnx import AttributeProto, ModelProto, TensorProto, defs

from optimizer.errors import ModelError
from optimizer.graph.ir import Model, Node
from optimizer.graph.schemas import attribute_types, find_schema
from optimizer.graph.tensor import DTYPES, Tensor, byte_size

MAX_TENSOR_ELEMENTS = 1 << 40


def validate(model: Model) -> None:
    newest = defs.onnx_opset_version()
    for info in (*model.graph.inputs.values(), *model.graph.output_infos):
        if (dtype := info.type.tensor_type.elem_type) and model.opset <= newest:
            _check_type(info.name, dtype, ())
    for graph in model.graph.graphs():
        for value, stored in graph.initializers.items():
            if isinstance(stored, Tensor):
                _check_tensor(value.name, stored)
        for node in graph.nodes:
            if model.opset < 1 and "::" not in node.op:
                raise ModelError(f"node '{node.label}' is a standard op, but the model imports no opset for those")
            # What a later opset allows is not known.
            if model.opset <= newest and (schema := find_schema(node.op, model.opset)):
                _check_arity(node, schema)
                _check_attributes(node, schema)
            if node.op == "Constant" and node.output.const is not None:
                _check_tensor(node.output.name, node.output.const)


def check_text(model: ModelProto) -> None:
    """Protobuf hands out bytes for text that is not UTF-8, and will not take them back."""
    ports = (*model.graph.input, *model.graph.output)
    dims = [dim for info in ports for dim in info.type.tensor_type.shape.dim]
    for message in (model, model.graph, *model.opset_import, *dims):
        for field, content in message.ListFields():
            if isinstance(content, bytes):
                raise ModelError(f"the text in {field.full_name} is not valid UTF-8: {content[:60]!r}")


def checked_byte_size(header: TensorProto) -> int:
    _check_type(header.name, header.data_type, tuple(header.dims))
    return byte_size(header.data_type, math.prod(header.dims))


def _check_type(name: str, dtype: int, shape: tuple[int, ...]) -> None:
    if dtype not in DTYPES:
        raise ModelError(f"tensor '{name}' has the unknown data type {dtype}")
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor '{name}' has a negative dimension: {list(shape)}")
    if math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise ModelError(f"tensor '{name}' declares the shape {list(shape)}, past the limit of 2^40 elements")


def _check_tensor(name: str, tensor: Tensor) -> None:
    if tensor.blob is not None:  # checked when it was found
        return
    _check_type(name, tensor.dtype, tensor.shape)
    if tensor.dtype != TensorProto.STRING:
        try:
            tensor.array()
        except (ValueError, TypeError) as error:
            raise ModelError(f"the data of tensor '{name}' does not fit its shape {list(tensor.shape)}") from error


@cache
def _required_attributes(schema: defs.OpSchema) -> list[str]:
    return [name for name, attribute in schema.attributes.items() if attribute.required]


def _check_attributes(node: Node, schema: defs.OpSchema) -> None:
    expected = attribute_types(node.op, node.opset)
    if not expected:
        return
    given = {attribute.name: attribute.type for attribute in node.proto.attribute}
    for name, kind in given.items():
        if expected.get(name, kind) != kind:
            found, wanted = map(AttributeProto.AttributeType.Name, (kind, expected[name]))
            raise ModelError(f"attribute '{name}' of node '{node.label}' is {found}, but {node.op} takes {wanted}")
    if "group" in given and "group" in expected and node.attrs["group"] < 1:
        raise ModelError(f"node '{node.label}' has group = {node.attrs['group']}, but {node.op} needs at least 1")
    for name in _required_attributes(schema):
        if name not in given:
            raise ModelError(f"node '{node.label}' lacks the attribute '{name}', which {node.op} requires")


def _check_arity(node: Node, schema: defs.OpSchema) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input or len(node.outputs) < schema.min_output:
        raise ModelError(
            f"node '{node.label}' has {len(node.inputs)} inputs and {len(node.outputs)} outputs, "
            f"which {node.op} does not allow at opset {node.opset}"
        )
    for value, formal in zip(node.inputs, schema.inputs, strict=False) if None in node.inputs else ():
        if value is None and formal.option == formal.option.Single:
            raise ModelError(f"node '{node.label}' leaves out an input that {node.op} requires")
