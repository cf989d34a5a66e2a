"""`buffer-fusing`: running clDNN's Concats, crops and Reshapes in place, and removing needless reorders."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from optimizer.graph import Graph, Node
from optimizer.ops.arguments import permutation
from optimizer.rewrite import Context, Pass, Patch, Refusal, find_rule, graph_rule, rule
from optimizer.rewrite.reshapes import reshape_to

from .recording import record_views


@rule("Transpose")
def unit_transpose_to_reshape(node: Node) -> Patch | None:
    """Transpose(x) = Reshape(x) if all axes but those of size 1 keep their order."""
    shape = node.input(0).shape
    if shape is None or any(a > b for a, b in pairwise(axis for axis in permutation(node) if shape[axis] != 1)):
        return None
    patch = Patch(node)
    return patch.replace(node.output, reshape_to(patch, node.input(0), node.output.shape))


@graph_rule
def record_fused_buffers(graph: Graph, context: Context[Any]) -> Iterator[Patch | Refusal]:
    """Record in the model's metadata which Concats, crops and Reshapes run in place."""
    return record_views("cldnn", graph, context)


BUFFER_FUSING = Pass(
    name="buffer-fusing",
    summary="Run Concat, channel Slice and Split, and Reshape in place, and remove reorders that change no bytes.",
    rules=[
        *map(find_rule, ("remove-no-op-cast", "remove-no-op-transpose", "merge-transposes")),
        unit_transpose_to_reshape,
        record_fused_buffers,
    ],
    origin="clDNN, prepare_buffer_fusing",
    helps="When the runtime follows the memory plan, and the model has many Concats, as DenseNets and U-Nets do.",
    differences=(
        "Offsets add up in a crop of a crop, and a Concat is checked whole before any input is moved. ONNX cannot "
        "express a view, so the views go into the model's metadata and the memory plan."
    ),
    example=("c = Concat(Conv(x), Pool(x))", "the same nodes; Conv and Pool write into c, and Concat copies nothing"),
)
