"""Removing what no output depends on."""

from collections.abc import Iterator, Sequence
from operator import gt

from optimizer.graph import Graph, Node, Value
from optimizer.graph.order import reachable
from optimizer.ops.traits import RECURRENT
from optimizer.rewrite import Context, Pass, Patch, graph_rule, require, rule

from .functions import without_unused_imports

# Ops that compute the same whichever of their optional outputs are asked for.
_WITH_OPTIONAL_OUTPUTS = ("Dropout", "LayerNormalization", "MaxPool", "SoftmaxCrossEntropyLoss", "Unique")


@graph_rule
def remove_unused_nodes(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """A node or a weight that nothing reads has no effect. Graph inputs stay."""
    for node in reversed(graph.nodes):
        # A node with no outputs at all can only be there for a side effect.
        if node.alive and node.outputs and not any(value.uses for value in node.outputs):
            yield Patch(node).remove_unused(node)
    if weights := [value for value in graph.initializers if not value.uses]:
        yield Patch(graph).remove_unused(*weights)


@graph_rule
def constants_to_initializers(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """Constant(value) = an initializer, from IR version 4 on. A graph's output keeps its node."""
    if graph.model.ir_version < 4:
        return
    patch = Patch(graph)
    for node in graph.nodes:
        if node.op == "Constant" and node.output.const is not None and not node.output.is_output and not node.mark:
            patch.replace(node.output, node.output.const)
    patch.note = f"{len(patch.replacements)} Constant nodes"
    yield patch


@rule(*_WITH_OPTIONAL_OUTPUTS, *RECURRENT)
def drop_optional_outputs(node: Node) -> Patch | None:
    """op(x) with an optional output that nothing reads = op(x) without it."""
    first = 0 if node.op in RECURRENT else 1
    unused = [index for index, value in enumerate(node.outputs) if index >= first and value.name and not value.uses]
    if not unused:
        return None
    if node.op == "MaxPool" and node.attr("auto_pad").startswith("SAME"):
        skips = any(map(gt, node.attrs.get("strides", ()), node.attr("kernel_shape")))
        require(not skips, "its padding may be negative, which onnxruntime takes only if it also returns indices")
    patch = Patch(node)
    copy = patch.copy(node)
    for index in unused:
        copy.outputs[index].name = ""
    while copy.outputs and not copy.outputs[-1].name:
        copy.outputs.pop()
    return patch.replace_node(node, copy)


@rule("If")
def drop_if_outputs(node: Node) -> Patch | None:
    """(a, unused) = If(c) is a = If(c) with branches that compute a alone."""
    kept = [index for index, value in enumerate(node.outputs) if value.uses]
    if len(kept) in (0, len(node.outputs)):
        return None
    patch = Patch(node)
    _keep_outputs(patch, node, kept, kept)
    return patch


@rule("Loop")
def drop_loop_outputs(node: Node) -> Patch | None:
    """A Loop needs no scan output that is unread, and no carried value that only feeds itself."""
    kept = _needed_loop_outputs(node)
    carried = range(len(node.inputs) - 2)
    dropped = [index for index in carried if index not in kept]
    lacks_required_state = node.opset < 11 and len(dropped) == len(carried)
    if len(kept) in (0, len(node.outputs)) or lacks_required_state:
        return None
    patch = Patch(node)
    copy = _keep_outputs(patch, node, kept, [0, *(index + 1 for index in kept)])
    [body] = copy.subgraphs
    body.inputs = {value: info for index, (value, info) in enumerate(body.inputs.items()) if index - 2 not in dropped}
    copy.inputs = [value for index, value in enumerate(copy.inputs) if index - 2 not in dropped]
    return patch


def _needed_loop_outputs(loop: Node) -> list[int]:
    [body] = loop.subgraphs
    states = {value: index for index, value in enumerate(list(body.inputs)[2:])}
    kept = {index for index, value in enumerate(loop.outputs) if value.uses}
    if len(kept) < len(loop.outputs):
        next_states = {value: body.outputs[index + 1] for value, index in states.items()}
        reached = _ancestors(body, [body.outputs[0], *(body.outputs[index + 1] for index in kept)], next_states)
        kept.update(index for value, index in states.items() if value in reached)
    return sorted(kept)


def _ancestors(graph: Graph, roots: Sequence[Value], next_states: dict[Value, Value]) -> set[Value]:
    def sources(value: Value) -> list[Value]:
        if value in next_states:
            return [next_states[value]]
        return value.producer.reads() if value.producer and value.graph is graph else []

    return set(reachable(roots, sources))


def _keep_outputs(patch: Patch, node: Node, kept: Sequence[int], kept_inside: Sequence[int]) -> Node:
    """Replace the node with a copy that has only these outputs, and whose subgraphs compute only those."""
    copy = patch.copy(node)
    for body in copy.subgraphs:
        body.sink.inputs = [body.outputs[index] for index in kept_inside]
        body.output_infos = [body.output_infos[index] for index in kept_inside]
        needed = _ancestors(body, body.outputs, {})
        body.members = {inner: None for inner in body.members if not needed.isdisjoint(inner.outputs)}
        body.forget_order()
    copy.outputs = [copy.outputs[index] for index in kept]
    patch.replace_each([node.outputs[index] for index in kept], copy.outputs)
    return copy


@graph_rule
def remove_unused_imports(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """A function that nothing calls, and an opset that no node is from, have no effect."""
    if graph.owner is None:
        yield without_unused_imports(graph)


REMOVE_DEAD = Pass(
    name="remove-dead",
    summary="Remove nodes, weights, outputs of nodes, functions and opset imports that nothing uses.",
    rules=[
        drop_optional_outputs,
        drop_if_outputs,
        drop_loop_outputs,
        remove_unused_nodes,
        constants_to_initializers,
        remove_unused_imports,
    ],
    helps="Always. Unused graph inputs stay, since callers still feed them.",
    example=("y, unused = MaxPool(x); dead = Relu(x)", "y = MaxPool(x)"),
)
