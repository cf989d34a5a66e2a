"""Copying a tensor that would otherwise need two addresses."""

from collections.abc import Iterator

from optimizer.graph import Graph, Node, Value
from optimizer.graph.order import reachable
from optimizer.rewrite import Context, Pass, Patch, graph_rule
from optimizer.targets import Target

from .layers import is_aligned, is_signal, is_transparent, origin

_PARTS = ("Split", "Slice")


@graph_rule
def copy_for_second_address(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """x = copy(x), where x would have to lie both in a Concat's result or a state, and somewhere else."""
    placed: set[Value] = set()
    for concat in [node for node in graph.nodes if node.op == "Concat" and is_signal(node.output)]:
        for index in range(len(concat.inputs)):
            source = origin(concat.input(index))
            if source in placed or source.graph is not graph:
                yield _copy(Patch(concat), concat, index, "its input has a place in another buffer")
            elif _is_view_of_input(source, context.target):
                yield _copy(Patch(concat), concat, index, "its input is a part of another tensor")
            placed.add(source)
    for output, old in context.target.state if graph.owner is None else ():
        index = next(index for index, value in enumerate(graph.outputs) if value.name == output)
        source = origin(graph.outputs[index])
        if output != old and (reason := _why_not_in_state(source, old, placed)):
            yield _copy(Patch(graph), graph.sink, index, reason)
        placed.add(source)


def _is_view_of_input(value: Value, target: Target) -> bool:
    crop = value.made_by(*_PARTS)
    return crop is not None and (crop.op == "Split" or is_aligned(crop, target))


def _why_not_in_state(source: Value, old_name: str, placed: set[Value]) -> str | None:
    writer = source.producer
    if writer is None or source in placed or writer.op in ("Concat", "Constant", *_PARTS):
        return "the new state has a place in another buffer"
    old = next(value for value in source.graph.inputs if value.name == old_name)
    readers = _readers_of_buffer(old)
    later = source.graph.nodes[source.graph.nodes.index(writer) + 1 :]
    if not readers.isdisjoint([*later, *(inner for node in later for body in node.subgraphs for inner in body.walk())]):
        return "the old state is read after the new one is computed"
    return None


def _readers_of_buffer(value: Value) -> set[Node]:
    """The nodes that read the value or a view of it."""

    def views(each: Value) -> list[Value]:
        return [view for node in each.readers if is_transparent(node) or node.op in _PARTS for view in node.outputs]

    return {reader for view in reachable([value], views) for reader in view.readers}


def _copy(patch: Patch, reader: Node, index: int, reason: str) -> Patch:
    copy = patch.mark(patch.op("Identity", reader.input(index)), f"copy: {reason}")
    patch.note = f"of '{reader.input(index).name}'"
    return patch.rewire(reader, index, copy)


INSERT_COPY = Pass(
    name="insert-copy",
    summary="Copy a tensor that would have to lie in two buffers at once.",
    rules=[copy_for_second_address],
    origin="OpenVINO GNA, insertCopyLayer",
    helps="On the GNA, where Concat, Split and state move no data and only decide addresses.",
    differences=(
        "Looks at every input of a Concat. Also copies a new state that is a graph input or a Concat's input, "
        "or that is computed before the last use of the old one."
    ),
    example=("y = Concat(a, a)", "y = Concat(a, Identity(a))"),
    lowering=True,
)
