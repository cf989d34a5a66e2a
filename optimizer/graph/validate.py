"""The checks that rules rely on. They are narrower than onnx's checker, which models that run well can fail."""

import math
from functools import cache

from onnx import TensorProto, defs

from optimizer.errors import ModelError
from optimizer.graph.ir import Model, Node
from optimizer.graph.schemas import find_schema
from optimizer.graph.tensor import Tensor

MAX_TENSOR_ELEMENTS = 1 << 40
_DTYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}


def validate(model: Model) -> None:
    for graph in model.graph.graphs():
        for value, stored in graph.initializers.items():
            if isinstance(stored, Tensor):
                _check_tensor(value.name, stored)
        for node in graph.nodes:
            _check_arity(node)
            if node.op == "Constant" and node.output.const is not None:
                _check_tensor(node.output.name, node.output.const)


def check_tensor_header(tensor: TensorProto) -> None:
    _check_type(tensor.name, tensor.data_type, tuple(tensor.dims))


def _check_type(name: str, dtype: int, shape: tuple[int, ...]) -> None:
    if dtype not in _DTYPES:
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
def _arity(op: str, opset: int) -> tuple[list[int], int, int, int] | None:
    schema = find_schema(op, opset)
    if schema is None:
        return None
    single = defs.OpSchema.FormalParameterOption.Single
    required = [index for index, formal in enumerate(schema.inputs) if formal.option == single]
    return required, schema.min_input, schema.max_input, schema.min_output


def _check_arity(node: Node) -> None:
    arity = _arity(node.op, node.opset)
    if arity is None:
        return
    required, fewest, most, fewest_outputs = arity
    if not fewest <= len(node.inputs) <= most or len(node.outputs) < fewest_outputs:
        raise ModelError(
            f"node '{node.label}' has {len(node.inputs)} inputs and {len(node.outputs)} outputs, "
            f"which {node.op} does not allow at opset {node.opset}"
        )
    if None in node.inputs and any(node.inputs[index] is None for index in required):
        raise ModelError(f"node '{node.label}' leaves out an input that {node.op} requires")
