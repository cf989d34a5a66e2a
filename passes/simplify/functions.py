"""Finding what a model's local functions use, and which of them nothing calls."""

from onnx import ModelProto

from optimizer.graph import Graph
from optimizer.graph.proto.functions import callee_key, function_key, nested_protos
from optimizer.graph.proto.read import remove_where
from optimizer.graph.schemas import STANDARD_DOMAINS
from optimizer.rewrite import Patch


def without_unused_imports(graph: Graph) -> Patch:
    """Remove the functions that the main graph never reaches, and the opsets that no node is from."""
    header = graph.model.header
    if header.training_info or (not header.functions and len(header.opset_import) < 2):
        return Patch(graph)
    uncalled = {function_key(function): function for function in header.functions}
    domains = set(STANDARD_DOMAINS)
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

    def prune(edited: ModelProto) -> None:
        remove_where(edited.functions, lambda function: function_key(function) in uncalled)
        remove_where(edited.opset_import, lambda entry: entry.domain in imports)

    return Patch(graph, ", ".join([*(function.name for function in uncalled.values()), *imports])).edit_header(prune)
