"""Inputs and outputs whose sizes share a name with others, and that onnxruntime would mistake for equal in size.

They have to keep their names. The result of a Reshape that changes nothing can be declared with true ones.
"""

from collections.abc import Iterator

from onnx import TensorProto

from optimizer.graph import Graph, Node, Value
from optimizer.graph.ir import SINK
from optimizer.graph.proto.functions import callee_key, function_key
from optimizer.graph.proto.size_names import declared_names, shared_names
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import ANY_FEATURE, Context, Patch, graph_rule
from passes.simplify.facts import has_common_type

_ROLE = "gives its sizes names of their own"
_MOST_DECLARATIONS = 8
"""The result of each reader needs one, so past this many the Reshape takes less room."""
_KEEP_FLOAT16 = RESHAPES | {"Concat", "Expand", "Gather", "Slice", "Split", "Transpose"}


@graph_rule
def part_namesakes(graph: Graph, context: Context[None]) -> Iterator[Patch]:
    """x = Reshape(x, its own shape), for the readers that onnxruntime would otherwise get wrong after a rewrite."""
    model = graph.model
    if graph.owner is not None or not model.changed or model.opset < 5 or not (shared := shared_names(graph)):
        return
    functions = set(map(function_key, model.header.functions))

    def misleads(reader: Node) -> bool:
        add = reader.output.only_reader if reader.op == "MatMul" else reader
        return callee_key(reader.proto) in functions or (add is not None and add.op == "Add" and _is_fused_by_name(add))

    for port in dict.fromkeys((*graph.inputs, *graph.outputs)):
        sizes = zip(declared_names(port), port.shape or (), strict=False)
        are_first = [size == shared[name][0] for name, size in sizes if name in shared]
        if not are_first or not has_common_type(port):
            continue
        uses = [use for use in port.uses if use[0].op not in (SINK, "Shape", "Size") and use[0].mark != _ROLE]
        if len(uses) <= _MOST_DECLARATIONS:
            uses = [
                use for use in uses if _copies_to_float32(use[0], port) or (not all(are_first) and misleads(use[0]))
            ]
        if uses:
            yield _parted(port, uses)


def _parted(port: Value, uses: list[tuple[Node, int]]) -> Patch:
    patch = Patch(port.graph, f"'{port.name}'")
    copy = next((node.output for node in port.readers if node.mark == _ROLE), None)
    if copy is None:
        copy = patch.op("Reshape", port, shape=[0] * (port.rank or 0), name=f"{port.name}@Reshape")
        patch.mark(copy, _ROLE)
    for node, index in uses:
        patch.rewire(node, index, copy)
    return patch.allow(ANY_FEATURE)


def _copies_to_float32(node: Node, port: Value) -> bool:
    """Such copies take their names from the inputs, whatever is declared for the float16 tensors they stand for."""
    if not port.is_input or TensorProto.FLOAT16 not in (port.dtype, *(value.dtype for value in node.outputs)):
        return False
    if node.op in _KEEP_FLOAT16:
        return not node.output.is_output and any(x.producer and x.dtype == TensorProto.FLOAT16 for x in node.reads())
    return "::" not in node.op and node.op != "Attention"


def _is_fused_by_name(add: Node) -> bool:
    """Into a Gemm or a SkipLayerNormalization, neither of which broadcasts as an Add does."""
    products = [value.made_by("MatMul") if value.rank == 2 else None for value in add.reads()]
    sides = [product.reads() if product else [value] for product, value in zip(products, add.reads(), strict=True)]
    left, right = ({name for value in side for name in declared_names(value) if name} for side in sides)
    is_normalized = any(reader.op in ("LayerNormalization", "ReduceMean") for reader in add.output.readers)
    is_fused = any(products) or (is_normalized and add.input(0).rank == add.input(1).rank == 3)
    return is_fused and add.input(0).shape != add.input(1).shape and not left.isdisjoint(right)
