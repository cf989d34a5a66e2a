"""Finding a model's local functions and their calls."""

from collections.abc import Iterator
from typing import TypeAlias

from onnx import FunctionProto, NodeProto

from optimizer.graph.from_proto import subgraph_protos

FunctionKey: TypeAlias = tuple[str, str, str]


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def callee_key(call: NodeProto) -> FunctionKey:
    return call.domain, call.op_type, call.overload


def nested_protos(function: FunctionProto) -> Iterator[NodeProto]:
    """The function's nodes, with those in its subgraphs and in the defaults of its attributes."""
    pending = [*function.node, *(node for default in function.attribute_proto for node in default.g.node)]
    while pending:
        node = pending.pop()
        yield node
        pending += [inner for body in subgraph_protos(node) for inner in body.node]
