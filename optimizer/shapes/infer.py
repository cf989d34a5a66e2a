"""Inferring what a node's outputs are from what its inputs are."""

from onnx import NodeProto, TensorProto, TypeProto, checker, shape_inference

from optimizer.graph.dims import Dim, symbol, unknown
from optimizer.graph.ir import Graph, Model, Node, Value
from optimizer.graph.schemas import find_schema


def infer_model(model: Model) -> None:
    for value, info in model.graph.inputs.items():
        if value.const is None:
            _learn(value, info.type, None)
    _infer_graph(model.graph)


def _infer_graph(graph: Graph) -> None:
    for node in graph.nodes:
        infer_node(node)


def infer_node(node: Node) -> list[Value]:
    """Refine the node's outputs, which never loses a fact, and return those that changed."""
    for subgraph in node.subgraphs:
        _infer_graph(subgraph)
    schema = find_schema(node.op, node.opset)
    if schema is None or node.subgraphs or node.output.const is not None:
        return []
    proto = NodeProto(op_type=node.op, attribute=node.proto.attribute)
    proto.input.extend(f"i{i}" if value else "" for i, value in enumerate(node.inputs))
    proto.output.extend(f"o{i}" for i in range(len(node.outputs)))
    symbols: dict[str, Dim] = {}
    types = {}
    data: dict[str, TensorProto] = {}
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is None:
            continue
        types[name] = _type_of(value, symbols)
        if value.const is not None and value.const.blob is None and value.const.size <= 64:
            value.const.write_to(data.setdefault(name, TensorProto()), node.model.blobs)
    try:
        inferred = shape_inference.infer_node_outputs(
            schema, proto, types, data, None, list(node.model.header.opset_import)
        )
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return []
    return [
        value
        for name, value in zip(proto.output, node.outputs, strict=True)
        if name in inferred and _learn(value, inferred[name], symbols)
    ]


def _type_of(value: Value, symbols: dict[str, Dim]) -> TypeProto:
    if value.container is not None:
        return value.container
    proto = TypeProto()
    proto.tensor_type.elem_type = value.dtype
    if value.shape is not None:
        proto.tensor_type.shape.SetInParent()
        for dim in value.shape:
            if isinstance(dim, int):
                proto.tensor_type.shape.dim.add(dim_value=dim)
            else:
                symbols[repr(dim)] = dim
                proto.tensor_type.shape.dim.add(dim_param=repr(dim))
    return proto


def _learn(value: Value, proto: TypeProto, symbols: dict[str, Dim] | None) -> bool:
    before = value.dtype, value.shape
    if not proto.HasField("tensor_type"):
        value.container = proto
        return False
    value.dtype = proto.tensor_type.elem_type or value.dtype
    if proto.tensor_type.HasField("shape"):
        dims: list[Dim] = []
        for axis, dim in enumerate(proto.tensor_type.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                dims.append(dim.dim_value)
            elif symbols is None:
                dims.append(symbol(dim.dim_param) if dim.dim_param not in ("", "?") else unknown())
            else:
                dims.append(symbols.get(dim.dim_param) or (value.shape[axis] if value.shape else unknown()))
        value.shape = tuple(dims)
    return before != (value.dtype, value.shape)
