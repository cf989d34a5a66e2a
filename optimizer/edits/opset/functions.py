"""Inlining a model's functions, since a body's attributes and types are known only where it is called."""

from collections.abc import Iterable

from onnx import FunctionProto, ModelProto, NodeProto
from onnx.inliner import inline_local_functions

from optimizer.edits.opset.nodes import revisions_of
from optimizer.edits.opset.revisions import is_plain
from optimizer.errors import UsageError
from optimizer.graph.proto.functions import FunctionKey, called_body, callee_key, inlinable, opsets_of
from optimizer.graph.proto.read import nested_node_protos, without
from optimizer.graph.schemas import plain_domain, revision


def inlined(source: ModelProto) -> ModelProto:
    model = without(source, "functions")
    opsets = opsets_of(model)
    for function in source.functions:
        for domain, version in opsets_of(function).items():
            if domain not in opsets:
                opsets[domain] = version
                model.opset_import.add(domain=domain, version=version)
    functions = inlinable(source.functions, opsets)

    def bind(nodes: Iterable[NodeProto]) -> None:
        """Give each call a function of its own with the attributes filled in: onnx's inliner ignores their defaults."""
        for call in list(nested_node_protos(nodes)):
            if (key := callee_key(call)) not in functions:
                continue
            function = functions[key]
            _require_same_ops(function, opsets, functions)
            call.overload = str(len(model.functions))
            bound = model.functions.add(
                name=function.name,
                domain=function.domain,
                overload=call.overload,
                input=function.input,
                output=function.output,
                node=called_body(function, call).node,
                opset_import=model.opset_import,
                value_info=function.value_info,
            )
            del call.attribute[:]
            bind(bound.node)

    bind(model.graph.node)
    try:
        return inline_local_functions(model)
    except Exception as error:  # the C++ side raises several unrelated types
        raise UsageError(f"cannot change the opset, as the model's functions cannot be inlined: {error}") from error


def _require_same_ops(function: FunctionProto, opsets: dict[str, int], local: dict[FunctionKey, FunctionProto]) -> None:
    """A body is read under the model's opsets once it is inlined."""
    own = opsets_of(function)
    for node in nested_node_protos(function.node):
        domain = plain_domain(node.domain)
        theirs, ours = own.get(domain), opsets.get(domain)
        if theirs is None or ours is None or theirs == ours or callee_key(node) in local:
            continue
        old = revision(node.op_type, own, domain)
        if old and old == revision(node.op_type, opsets, domain):
            continue
        crossed = [each for each in revisions_of(node.op_type) if theirs < each <= ours]
        if domain or not old or not crossed or not all(is_plain(node.op_type, each) for each in crossed):
            raise UsageError(
                f"cannot change the opset: the function '{function.name}' has {node.op_type} of opset {theirs}, "
                f"which is another op in the model's opset {ours}"
            )
