"""A model's local functions and their calls."""

from typing import TypeAlias

from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto

from optimizer.graph.from_proto import nested_node_protos

FunctionKey: TypeAlias = tuple[str, str, str]


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def callee_key(call: NodeProto) -> FunctionKey:
    return call.domain, call.op_type, call.overload


def called_body(function: FunctionProto, call: NodeProto) -> GraphProto:
    """The body with the call's attributes where it refers to them. One that the call lacks takes the op's default."""
    body = GraphProto(
        node=function.node,
        input=[ValueInfoProto(name=name) for name in function.input],
        output=[ValueInfoProto(name=name) for name in function.output],
    )
    settings = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for node in list(nested_node_protos(body.node)):
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in settings:
                name = attribute.name
                attribute.CopyFrom(settings[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
    return body
