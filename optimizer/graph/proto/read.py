"""Building the IR from protobufs, refusing graphs that are not well formed."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from optimizer.errors import ModelError
from optimizer.graph.blobs import BlobTable
from optimizer.graph.ir import MARK_PREFIX, Graph, Model, Node, Value
from optimizer.graph.schemas import STANDARD_DOMAINS, attribute_types, may_have_subgraphs
from optimizer.graph.tensor import Tensor

M = TypeVar("M", bound=Message)

_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def without(message: M, *fields: str) -> M:
    """A copy that never touches the named fields, which may be large."""
    return type(message)(**{field.name: value for field, value in message.ListFields() if field.name not in fields})


def remove_where(items: MutableSequence[M], is_unwanted: Callable[[M], object]) -> None:
    """For a repeated field, which cannot be assigned to."""
    for index in reversed(range(len(items))):
        if is_unwanted(items[index]):
            del items[index]


def initializer_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {sparse.values.name for sparse in graph.sparse_initializer}


def model_from_proto(proto: ModelProto, blobs: BlobTable) -> Model:
    """`proto` may hold stubs for `blobs`, but no other external data. Shapes are not inferred yet."""
    model = Model(without(proto, "graph"), blobs)
    model.graph = graph_from_proto(proto.graph, model, None, {})
    for graph in model.graph.graphs():  # sorting finds cycles
        model.value_names.register(graph.value_infos.keys() - {value.name for value in graph.values()})
    return model


def graph_from_proto(proto: GraphProto, model: Model, owner: Node | None, outer: Mapping[str, Value]) -> Graph:
    graph = Graph(model, proto, owner)
    local: dict[str, Value] = {}
    _read_sources(graph, local)
    for position, node_proto in enumerate(proto.node):
        node = _declare_node(node_proto, graph, local)
        node.position = position
        graph.members[node] = None
    model.value_names.register(local)
    model.node_names.register([node.name for node in graph.members])

    for node in graph.members:
        names = node.proto.input
        connect(node, [_resolve(name, node, local, outer) if name else None for name in names])
        if may_have_subgraphs(node.op, model.opset):
            scope = ChainMap(local, outer)  # type: ignore[arg-type]
            node.subgraphs = tuple(graph_from_proto(body, model, node, scope) for body in subgraph_protos(node.proto))
        elif node.op == "Constant":
            _read_constant(node)

    graph.output_infos = list(proto.output)
    graph.value_infos = {info.name: info for info in proto.value_info}
    connect(graph.sink, [_resolve(info.name, graph.sink, local, outer) for info in graph.output_infos])
    return graph


def subgraph_protos(node: NodeProto) -> list[GraphProto]:
    bodies = []
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            bodies.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            bodies.extend(attribute.graphs)
    return bodies


def nested_node_protos(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Every node, each followed by the nodes of its subgraphs."""
    for node in nodes:
        yield node
        for body in subgraph_protos(node):
            yield from nested_node_protos(body.node)


def connect(node: Node, inputs: list[Value | None]) -> None:
    node.inputs, node.first_inputs, node.alive = inputs, tuple(inputs), True
    for index, value in enumerate(inputs):
        if value is not None:
            value.uses[node, index] = None


def _define(name: str, graph: Graph, local: dict[str, Value], producer: Node | None = None) -> Value:
    if not isinstance(name, str):
        raise ModelError(f"the name {name!r} is not valid UTF-8")
    if name in local:
        raise ModelError(f"the value '{name}' is defined twice")
    value = Value(name, graph, producer)
    if name:
        local[name] = value
    return value


def _read_sources(graph: Graph, local: dict[str, Value]) -> None:
    for info in graph.proto.input:
        graph.inputs[_define(info.name, graph, local)] = info

    def initialized(header: TensorProto) -> Value:
        value = local.get(header.name)
        return _define(header.name, graph, local) if value is None or value in graph.initializers else value

    for proto in graph.proto.initializer:
        value = initialized(proto)
        tensor = graph.initializers[value] = Tensor.from_proto(proto, graph.model.blobs)
        if graph.model.ir_version < 4 or not value.is_input:
            value.hold(tensor)
    for sparse in graph.proto.sparse_initializer:
        value = initialized(sparse.values)
        graph.initializers[value] = sparse
        value.dtype, value.shape = sparse.values.data_type, tuple(sparse.dims)


def _declare_node(proto: NodeProto, graph: Graph, local: dict[str, Value]) -> Node:
    op = proto.op_type if proto.domain in STANDARD_DOMAINS else f"{proto.domain}::{proto.op_type}"
    node = Node(op, proto, graph, ())
    if not (isinstance(node.op, str) and isinstance(node.name, str) and isinstance(proto.doc_string, str)):
        raise ModelError(f"the node {node.name!r} holds text that is not valid UTF-8")
    node.outputs = [_define(name, graph, local, node) for name in proto.output]
    if MARK_PREFIX in proto.doc_string:
        graph.model.has_marks = True
    return node


def _resolve(name: str, reader: Node, local: dict[str, Value], outer: Mapping[str, Value]) -> Value:
    value = local.get(name) or outer.get(name)
    if value is None:
        role = "is a graph output" if reader is reader.graph.sink else f"is read by node '{reader.label}'"
        raise ModelError(f"the value '{name}' {role} but is undefined: no node, input or initializer provides it")
    return value


def _read_constant(node: Node) -> None:
    if len(node.proto.attribute) != 1 or len(node.outputs) != 1 or subgraph_protos(node.proto):
        raise ModelError(f"the Constant node '{node.label}' needs exactly one value and one output")
    [(name, content)] = node.attrs.items()
    if isinstance(content, Tensor):
        node.output.hold(content)
    elif name in _CONSTANT_DTYPES and node.proto.attribute[0].type == attribute_types("Constant", 13)[name]:
        node.output.hold(Tensor.from_array(np.array(content, _CONSTANT_DTYPES[name])))
