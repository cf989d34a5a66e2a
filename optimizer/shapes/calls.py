"""Inference through calls of a model's local functions."""

from onnx import FunctionProto, GraphProto, ModelProto

from optimizer.graph.ir import Model, Node
from optimizer.graph.proto.functions import called_body, callee_key, function_key
from optimizer.graph.proto.read import graph_from_proto, nested_node_protos, remove_where
from optimizer.ops.features import note_features
from optimizer.shapes.control import InferGraph
from optimizer.shapes.facts import Facts, assign, facts_of

MAX_NODES_PER_CALL = 50_000
MAX_CALL_DEPTH = 32


class _Library:
    """A model's functions, and what is left to spend on the outermost call in progress."""

    def __init__(self, header: ModelProto) -> None:
        self.count = len(header.functions)
        self.functions = {function_key(each): each for each in header.functions}
        self.depth = 0
        self.budget = 0


def infer_call(node: Node, infer_graph: InferGraph) -> list[Facts] | None:
    """Infer a throwaway copy of the function's body. None if the node calls no function, or one that is too large."""
    model = node.model
    library: _Library | None = model.analyses.get(_Library)
    if library is None or (not library.depth and library.count != len(model.header.functions)):
        library = model.analyses[_Library] = _Library(model.header)
    function = library.functions.get(callee_key(node.proto))
    if function is None or node.subgraphs:
        return None
    library.budget = (library.budget if library.depth else MAX_NODES_PER_CALL) - len(function.node)
    if library.budget < 0 or library.depth >= MAX_CALL_DEPTH:
        return None
    scratch = Model(ModelProto(ir_version=model.ir_version, opset_import=function.opset_import), model.blobs)
    scratch.analyses[_Library] = library
    body = scratch.graph = graph_from_proto(_instance(function, node), scratch, None, {})
    for inner in body.members:
        note_features(inner)
    for parameter, argument in zip(body.inputs, node.reads(), strict=False):
        assign(parameter, facts_of(argument))
        parameter.const = argument.const
    library.depth += 1
    try:
        infer_graph(body)
    finally:
        library.depth -= 1
    return [facts_of(value) for value in body.outputs]


def _instance(function: FunctionProto, call: Node) -> GraphProto:
    """The body, without the inputs that the call leaves out."""
    graph = called_body(function, call.proto)
    absent = {name for index, name in enumerate(function.input) if call.optional_input(index) is None}
    remove_where(graph.input, lambda info: info.name in absent)
    for node in nested_node_protos(graph.node):
        node.input[:] = ["" if name in absent else name for name in node.input]
    return graph
