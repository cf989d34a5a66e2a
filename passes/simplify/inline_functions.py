"""Replacing calls of a model's local functions with their bodies, so that every other rule can see the nodes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from onnx import FunctionProto, OperatorSetIdProto, TensorProto

from optimizer.errors import ModelError
from optimizer.graph import Graph, Model, Node
from optimizer.graph.proto.functions import (
    FunctionKey,
    called_body,
    callee_key,
    callees_first,
    inlinable,
    nested_protos,
    opsets_of,
)
from optimizer.graph.proto.read import graph_from_proto
from optimizer.graph.schemas import plain_domain, revision
from optimizer.rewrite import Context, Pass, Patch, Refusal, Size, graph_rule, option, require
from optimizer.units import format_size

from .folding.budget import budget_of
from .functions import without_unused_imports

_Functions = Mapping[FunctionKey, FunctionProto]
_SUFFIX_BYTES = 4  # what makes the name in another copy unique


@dataclass(frozen=True)
class Options:
    max_growth: Size = option(
        Size(0), "The bytes that inlining may add, if more than 3.4 KB or 0.75% of the weights.", minimum=0
    )


@graph_rule
def inline_calls(graph: Graph, context: Context[Options]) -> Iterator[Patch | Refusal]:
    """f(x) = the body of the local function f, with x for its inputs."""
    model = graph.model
    if graph.owner is not None or not model.header.functions:
        return
    functions = inlinable(model.header.functions, model.opsets)
    pending = [node for node in reversed(graph.walk()) if callee_key(node.proto) in functions]
    if not pending:
        return
    growth, sites = _growth(pending, functions, model)
    budget = budget_of(context)
    fits = growth <= max(budget.allowance - budget.growth, context.options.max_growth)
    budget.growth += growth * fits
    while pending:
        call = pending.pop()
        if not call.alive or (key := callee_key(call.proto)) not in functions:
            continue
        try:
            reason = f"inlining would add about {format_size(growth)}; pass -p inline-functions:max-growth={growth}"
            require(fits or sites[key] == 1, reason)
            if imports := _missing_imports(functions[key], functions, model):
                yield Patch(call).edit_header(lambda header: header.opset_import.extend(imports))
            patch = _inlined(call, functions[key])
        except Refusal as refusal:
            yield refusal.at(call)
            continue
        yield patch
        for node in reversed(patch.nodes):
            pending += [node, *(inner for subgraph in node.subgraphs for inner in subgraph.walk())]
    yield without_unused_imports(graph)


def _growth(calls: list[Node], functions: _Functions, model: Model) -> tuple[int, Counter[FunctionKey]]:
    """About how many bytes inlining everything would add, and from how many places each function is called."""
    callees = callees_first(functions)
    copies = Counter(callee_key(call.proto) for call in calls)
    sites = copies.copy()
    growth = 0
    longest = max((len(value.name) for call in calls for value in call.reads()), default=0)
    settings = max(sum(each.ByteSize() + _blob_bytes(each.t, model) for each in call.proto.attribute) for call in calls)
    for key in reversed(callees):
        if copies[key]:
            for callee in callees[key]:
                copies[callee] += copies[key]
                sites[callee] += 1
            function = functions[key]
            nodes = list(nested_protos(function))
            names = [
                name for node in nodes if callee_key(node) not in functions for name in (*node.input, *node.output)
            ]
            formals = set(function.input)
            renaming = sum(longest if name in formals else _SUFFIX_BYTES for name in names)
            attributes = [each for node in nodes for each in node.attribute]
            bound = settings * sum(bool(each.ref_attr_name) for each in attributes)
            stored = sum(node.ByteSize() for node in function.node if callee_key(node) not in functions)
            stored += sum(_blob_bytes(each.t, model) for each in attributes)
            growth += (copies[key] - 1) * (stored + renaming) + copies[key] * bound
    return growth, sites


def _blob_bytes(tensor: TensorProto, model: Model) -> int:
    blob = model.blobs.find(tensor)
    return blob.length if blob else 0


def _missing_imports(function: FunctionProto, functions: _Functions, model: Model) -> list[OperatorSetIdProto]:
    """The opsets that the model must import for the body, whose ops must mean the same under the model's own."""
    theirs, ours = opsets_of(function), model.opsets
    missing = {}
    for node in nested_protos(function):
        domain = plain_domain(node.domain)
        if not ours.get(domain):
            require(domain in theirs, f"its function imports no opset for {node.op_type}")
            missing[domain] = theirs[domain]
        elif theirs.get(domain, ours[domain]) != ours[domain] and callee_key(node) not in functions:
            version = revision(node.op_type, theirs, domain)
            require(
                version and version == revision(node.op_type, ours, domain),
                f"its function has {node.op_type} of opset {theirs[domain]}, and the model has opset {ours[domain]}",
            )
    return [OperatorSetIdProto(domain=domain, version=version) for domain, version in missing.items()]


def _inlined(call: Node, function: FunctionProto) -> Patch:
    require(not call.subgraphs, "it passes a subgraph to its function")
    fits = len(call.inputs) <= len(function.input) and len(call.outputs) <= len(function.output)
    require(fits, "it has more inputs or outputs than its function")
    try:
        body = graph_from_proto(called_body(function, call.proto), call.model, None, {})
    except ModelError as error:
        raise Refusal(f"its function is not valid: {error}") from None
    patch = Patch(call, function.name)
    arguments = [call.optional_input(index) for index in range(len(function.input))]
    for old, new in zip(call.outputs, patch.inline(body, arguments), strict=False):
        require(new.graph is not body or not old.uses, "its function returns an input that it leaves out")
        patch.replace(old, new)
    return patch


INLINE_FUNCTIONS = Pass(
    name="inline-functions",
    summary="Replace calls of the model's own functions with their bodies.",
    rules=[inline_calls],
    options=Options,
    helps="When an exporter kept modules as functions: no other rule looks inside one, and few runtimes load them.",
    example=("y = local.Block(x), where Block(a) = Relu(Neg(a))", "y = Relu(Neg(x))"),
)
