"""Between facts and the TypeProtos of a model's declarations and of onnx's own inference."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, TensorShapeProto, TypeProto, checker, helper, shape_inference

from optimizer.graph.dims import UNNAMED, Dim, symbol, unknown, unnamed_symbol
from optimizer.graph.ir import Graph, Node, Value
from optimizer.graph.proto.declarations import innermost
from optimizer.graph.schemas import allowed_types, find_schema
from optimizer.graph.tensor import DTYPES, Tensor, numpy_dtype
from optimizer.ops.elements import MAX_ELEMENTS, numbers
from optimizer.shapes.facts import Facts


def from_type(proto: TypeProto, size_of: Callable[[int, TensorShapeProto.Dimension], Dim]) -> Facts:
    if not proto.HasField("tensor_type"):
        return Facts(container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    shape = tuple(size_of(*each) for each in enumerate(tensor.shape.dim)) if tensor.HasField("shape") else None
    return Facts(tensor.elem_type if tensor.elem_type in DTYPES else 0, shape)


def is_fixed(dim: TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def input_facts(graph: Graph) -> dict[Value, Facts]:
    """What the main graph's declarations promise. Each dynamic size is a symbol of its own, whatever it is called."""
    taken: set[str] = set()

    def size_of(input_name: str, axis: int, dim: TensorShapeProto.Dimension) -> Dim:
        if is_fixed(dim):
            return dim.dim_value
        if not isinstance(dim.dim_param, str) or dim.dim_param.strip() in UNNAMED or dim.dim_param in taken:
            return unnamed_symbol(input_name, axis)
        taken.add(dim.dim_param)
        return symbol(dim.dim_param)

    return {
        value: from_type(info.type, partial(size_of, value.name))
        for value, info in graph.inputs.items()
        if value.const is None
    }


def without_sizes(proto: TypeProto) -> Facts:
    """The type and rank alone."""
    facts = from_type(proto, lambda axis, dim: unknown())
    return facts._replace(container=without_shapes(facts.container))


def without_shapes(container: TypeProto | None) -> TypeProto | None:
    if container is None:
        return None
    copy = deepcopy(container)
    if (inner := innermost(copy)).HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")
    return copy


def declared_outputs(node: Node) -> list[Facts]:
    """For an op that nothing is known of, the types that the file declares. Its shapes may be stale."""
    infos = (value.declaration if node.alive else None for value in node.outputs)
    return [Facts() if info is None else without_sizes(info.type)._replace(shape=None) for info in infos]


def ask_onnx(node: Node) -> list[Facts] | None:
    """What onnx's own inference says of the outputs. None if it does not know the op."""
    domain, _, op = node.op.rpartition("::")
    schema = find_schema(op, node.model.opsets.get(domain, 0), domain)
    if schema is None:
        return None
    proto = NodeProto(op_type=op, domain=domain, attribute=node.proto.attribute)
    proto.input.extend(f"i{index}" if value else "" for index, value in enumerate(node.inputs))
    proto.output.extend(f"o{index}" if value.name else "" for index, value in enumerate(node.outputs))
    given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value is not None}
    if not all(value.dtype or value.container is not None for value in given.values()):
        return [Facts()] * len(node.outputs)
    # A name would outlive its meaning inside a sequence's type.
    gives_container = any("(tensor" in kind for kind in allowed_types(schema, schema.outputs[0].type_str))
    names: dict[Dim, str] | None = None if gives_container else {}
    types = {name: _to_type(value, names) for name, value in given.items()}
    data = {name: tensor for name, value in given.items() if (tensor := _small_tensor(value)) is not None}
    try:
        inferred = shape_inference.infer_node_outputs(
            schema, proto, types, data, None, list(node.model.header.opset_import)
        )
    except (shape_inference.InferenceError, checker.ValidationError):
        return [Facts()] * len(node.outputs)
    if op == "SplitToSequence" and node.optional_input(1) and not node.attr("keepdims"):
        # onnxruntime drops the axis, which the standard says to keep once sizes are given.
        return [without_sizes(inferred[name]) if name in inferred else Facts() for name in proto.output]
    dims = {name: dim for dim, name in (names or {}).items()}

    def size_of(axis: int, dim: TensorShapeProto.Dimension) -> Dim:
        return dim.dim_value if is_fixed(dim) else dims.get(dim.dim_param) or unknown()

    return [from_type(inferred[name], size_of) if name in inferred else Facts() for name in proto.output]


def _to_type(value: Value, names: dict[Dim, str] | None) -> TypeProto:
    if value.container is not None:
        return value.container

    def name_of(dim: Dim) -> str | None:
        return None if names is None else names.setdefault(dim, f"\0{len(names)}")

    shape = None if value.shape is None else [dim if isinstance(dim, int) else name_of(dim) for dim in value.shape]
    return helper.make_tensor_type_proto(value.dtype, shape)


def _small_tensor(value: Value) -> TensorProto | None:
    tensor = value.const
    if tensor is None and (items := numbers(value)) is not None:
        tensor = Tensor.from_array(np.array(items, numpy_dtype(value.dtype)).reshape(value.static_shape or ()))
    if tensor is None or tensor.blob is not None or tensor.size > MAX_ELEMENTS:
        return None
    proto = TensorProto()
    tensor.write_to(proto, value.graph.model.blobs)
    return proto
