"""Turning the IR back into protobufs. Large tensors become stubs."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, helper

from optimizer.graph.blobs import BlobTable
from optimizer.graph.ir import Graph, Model, Node, Value
from optimizer.graph.proto.declarations import correct, valid_value_infos
from optimizer.graph.proto.read import subgraph_protos, without
from optimizer.graph.proto.size_names import declare_namesakes_apart
from optimizer.graph.tensor import FLOATS, Tensor

MODELLED_FIELDS = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")


class Skeleton(NamedTuple):
    """A model whose large tensors are stubs that refer to `blobs`."""

    proto: ModelProto
    blobs: BlobTable

    def copy(self) -> "Skeleton":
        """One to edit, which shares the blobs."""
        return Skeleton(deepcopy(self.proto), self.blobs)


def model_to_skeleton(model: Model) -> Skeleton:
    if model.changed:
        rename_shadowing_values(model.graph)
    skeleton = Skeleton(deepcopy(model.header), model.blobs.copy())
    write_graph(model.graph, skeleton.proto.graph, skeleton.blobs)
    if model.changed:
        declare_namesakes_apart(model.graph, skeleton.proto.graph)
    return skeleton


def write_graph(graph: Graph, proto: GraphProto, blobs: BlobTable) -> None:
    proto.CopyFrom(without(graph.proto, *MODELLED_FIELDS))
    for value, info in graph.inputs.items():
        proto.input.append(info)
        proto.input[-1].name = value.name
    for value, info in zip(graph.outputs, graph.output_infos, strict=True):
        proto.output.append(info)
        proto.output[-1].name = value.name
        if graph.model.changed:
            correct(proto.output[-1], value)
    for value, stored in graph.initializers.items():
        if not isinstance(stored, Tensor):
            proto.sparse_initializer.append(stored)
            proto.sparse_initializer[-1].values.name = value.name
        elif _needs_constant_node(value):
            constant = proto.node.add(op_type="Constant", output=[value.name])
            stored.write_to(constant.attribute.add(name="value", type=AttributeProto.TENSOR).t, blobs)
        else:
            initializer = proto.initializer.add()
            stored.write_to(initializer, blobs)
            initializer.name = value.name
            if graph.model.changed and graph.model.ir_version < 4 and not value.is_input:
                proto.input.append(helper.make_tensor_value_info(value.name, stored.dtype, stored.shape))
    for node in graph.nodes:
        write_node(node, proto.node.add(), blobs)
    proto.value_info.extend(valid_value_infos(graph) if graph.model.changed else graph.proto.value_info)


def write_node(node: Node, proto: NodeProto, blobs: BlobTable) -> None:
    proto.CopyFrom(node.proto)
    if node.name:
        proto.name = node.name
    proto.input[:] = [value.name if value else "" for value in node.inputs]
    proto.output[:] = [value.name for value in node.outputs]
    if node.subgraphs:
        for subgraph, body in zip(node.subgraphs, subgraph_protos(proto), strict=True):
            write_graph(subgraph, body, blobs)


def _needs_constant_node(value: Value) -> bool:
    """Before IR version 4 an initializer has to be an input, and runtimes expect a node behind each output."""
    model = value.graph.model
    if not model.changed or value.is_input:
        return False
    # Before opset 9 a Constant node holds floats only.
    if model.opset < 9 and value.dtype not in FLOATS:
        return model.ir_version < 4 and value.graph.owner is not None
    return model.ir_version < 4 or value.is_output


def rename_shadowing_values(graph: Graph, outer_scopes: Sequence[set[str]] = ()) -> None:
    """A subgraph may reuse a name that the outer graph defines later, which stops being valid when nodes move."""
    if outer_scopes:
        for value in graph.values():
            if any(value.name in scope for scope in outer_scopes):
                value.name = graph.model.value_names.fresh(value.name)
    if subgraphs := [subgraph for node in graph.nodes for subgraph in node.subgraphs]:
        scopes = [*outer_scopes, {value.name for value in graph.values()}]
        for subgraph in subgraphs:
            rename_shadowing_values(subgraph, scopes)
