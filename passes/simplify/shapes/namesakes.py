"""Inputs and outputs whose sizes share a name with others, and that onnxruntime would mistake for equal in size.

They have to keep their names. The result of a Reshape that changes nothing can be declared with true ones.
"""

from collections.abc import Iterator

from optimizer.graph import Graph, Node, Value
from optimizer.graph.ir import SINK
from optimizer.graph.proto.functions import function_key
from optimizer.graph.proto.size_names import declared_names, shared_names
from optimizer.ops.traits import MEASURES, has_common_type
from optimizer.rewrite import ANY_FEATURE, Context, Patch, graph_rule

_ROLE = "gives its sizes names of their own"
_MOST_DECLARATIONS = 8
"""The result of each reader needs one, so past this many the Reshape takes less room."""


@graph_rule
def part_namesakes(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """x = Reshape(x, its own shape), for the readers that onnxruntime would otherwise get wrong after a rewrite."""
    model = graph.model
    if graph.owner is not None or not model.changed or model.opset < 5 or not (shared := shared_names(graph)):
        return
    from optimizer.runtime.onnxruntime.size_names import copies_to_float32, trusts_names

    functions = set(map(function_key, model.header.functions))
    for port in dict.fromkeys((*graph.inputs, *graph.outputs)):
        sizes = zip(declared_names(port), port.shape or (), strict=False)
        are_first = [size == shared[name][0] for name, size in sizes if name in shared]
        if not are_first or not has_common_type(port):
            continue
        uses = [use for use in port.uses if use[0].op not in (SINK, *MEASURES) and use[0].mark != _ROLE]
        if len(uses) <= _MOST_DECLARATIONS:
            misled = {node for node, _ in uses if not all(are_first) and trusts_names(node, functions)}
            uses = [(node, index) for node, index in uses if node in misled or copies_to_float32(node, port)]
        if uses:
            yield _parted(port, uses)


def _parted(port: Value, uses: list[tuple[Node, int]]) -> Patch:
    patch = Patch(port.graph, f"'{port.name}'")
    copy = next((node.output for node in port.readers if node.mark == _ROLE), None)
    if copy is None:
        copy = patch.mark(patch.op("Reshape", port, shape=[0] * (port.rank or 0), name=f"{port.name}@Reshape"), _ROLE)
    for node, index in uses:
        patch.rewire(node, index, copy)
    return patch.allow(ANY_FEATURE)
