"""Finding what a model's local functions use, and which of them nothing calls."""

from collections.abc import Collection, Sequence

from onnx import FunctionProto, ModelProto

from optimizer.graph import Graph
from optimizer.graph.proto.functions import callee_key, function_key, nested_protos
from optimizer.rewrite import Patch


def without_unused_imports(graph: Graph) -> Patch:
    """Remove the functions that the main graph never reaches, and the opsets that no node is from."""
    header = graph.model.header
    if header.training_info or (not header.functions and len(header.opset_import) < 2):
        return Patch(graph)
    uncalled = {function_key(function): function for function in header.functions}
    domains = {"", "ai.onnx"}
    # Subgraphs are walked in the IR, since those in a node's protobuf are out of date.
    pending = [node.proto for node in graph.walk()]
    while pending:
        proto = pending.pop()
        domains.add(proto.domain)
        if (function := uncalled.pop(callee_key(proto), None)) is not None:
            pending += nested_protos(function)
    imports = [entry.domain for entry in header.opset_import if entry.domain not in domains]
    if len(imports) == len(header.opset_import):
        imports.pop()  # a model has to import something
    if not (uncalled or imports):
        return Patch(graph)
    note = ", ".join([*(function.name for function in uncalled.values()), *imports])
    return Patch(graph, note).edit_header(lambda edited: _remove_from(edited, list(uncalled.values()), imports))


def _remove_from(header: ModelProto, functions: Sequence[FunctionProto], domains: Collection[str]) -> None:
    keys = {function_key(function) for function in functions}
    for index in reversed(range(len(header.functions))):
        if function_key(header.functions[index]) in keys:
            del header.functions[index]
    for index in reversed(range(len(header.opset_import))):
        if header.opset_import[index].domain in domains:
            del header.opset_import[index]
