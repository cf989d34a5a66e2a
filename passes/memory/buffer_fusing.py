"""`buffer-fusing`: running clDNN's Concats, crops and Reshapes in place, and removing needless reorders."""

from collections.abc import Iterator
from typing import Any

from optimizer.graph import Graph
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule
from passes.memory.recording import record_views
from passes.simplify.chains.transposes import merge_transposes, unit_transpose_to_reshape
from passes.simplify.no_ops import remove_no_op_cast, remove_no_op_transpose


@graph_rule
def record_fused_buffers(graph: Graph, context: Context[Any]) -> Iterator[Patch | Refusal]:
    """Record in the model's metadata which Concats, crops and Reshapes run in place."""
    return record_views("cldnn", graph, context)


BUFFER_FUSING = Pass(
    name="buffer-fusing",
    summary="Run Concat, channel Slice and Split, and Reshape in place, and remove reorders that change no bytes.",
    rules=[
        remove_no_op_cast,
        remove_no_op_transpose,
        merge_transposes,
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
