"""A model's local functions and their calls."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain
from typing import TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from optimizer.errors import ModelError
from optimizer.graph.order import CycleError, in_dependency_order, reachable
from optimizer.graph.proto.read import nested_node_protos, subgraph_protos
from optimizer.graph.schemas import is_standard, plain_domain, revision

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


def called_functions(nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]) -> list[FunctionProto]:
    """Those that the nodes reach. A model should hold no others: onnxruntime takes time for each, at every load."""
    found: dict[FunctionKey, FunctionProto] = {}
    pending = list(nested_node_protos(nodes)) if functions else []
    for key in map(callee_key, pending):
        if key in functions and key not in found:
            found[key] = functions[key]
            pending += nested_protos(functions[key])
    return list(found.values())


def callees_first(functions: Mapping[FunctionKey, FunctionProto]) -> dict[FunctionKey, list[FunctionKey]]:
    """The calls in each function, which comes after all that it calls."""
    calls = {key: [*filter(functions.get, map(callee_key, nested_protos(each)))] for key, each in functions.items()}
    try:
        return {key: calls[key] for key in in_dependency_order(calls, calls.__getitem__)}
    except CycleError as cycle:
        raise ModelError(f"the function '{cycle.args[0][1]}' calls itself, and ONNX allows no recursion") from None


def functions_with(
    functions: Iterable[FunctionProto], is_wanted: Callable[[NodeProto], bool]
) -> dict[FunctionKey, FunctionProto]:
    """Those that hold such a node, or call a function that does."""
    by_key = {function_key(function): function for function in functions}
    callers: dict[FunctionKey, list[FunctionKey]] = defaultdict(list)
    for key, function in by_key.items():
        for node in nested_protos(function):
            callers[callee_key(node)].append(key)
    holders = [key for key, function in by_key.items() if any(map(is_wanted, nested_protos(function)))]
    return {key: by_key[key] for key in reachable(holders, callers.__getitem__)}


def inlinable(functions: Iterable[FunctionProto], opsets: Mapping[str, int]) -> dict[FunctionKey, FunctionProto]:
    """A runtime prefers its own op to a function of the same name."""
    return {function_key(each): each for each in functions if not revision(each.name, opsets, each.domain)}


def opsets_of(holder: ModelProto | FunctionProto) -> dict[str, int]:
    return {plain_domain(entry.domain): entry.version for entry in holder.opset_import}


def all_node_protos(model: ModelProto) -> Iterator[NodeProto]:
    """Those of the main graph, of the functions, and of all subgraphs."""
    return nested_node_protos(chain(model.graph.node, *(function.node for function in model.functions)))


def is_custom(node: NodeProto, defined: Container[FunctionKey]) -> bool:
    """Whether the node is neither a standard op nor a call of one of the `defined` functions."""
    return not is_standard(node.op_type, node.domain) and callee_key(node) not in defined


def custom_nodes_of(model: ModelProto) -> list[NodeProto]:
    defined = set(map(function_key, model.functions))
    return [node for node in all_node_protos(model) if is_custom(node, defined)]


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
