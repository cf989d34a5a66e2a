"""Proving that two models which agree on single samples agree on a batch of them."""

from collections.abc import Mapping

from optimizer.edits.interface import with_sizes
from optimizer.edits.samples import MARKED_SIZE, SampleFlow
from optimizer.graph import Node, Value
from optimizer.graph.proto.declarations import is_disproved
from optimizer.graph.proto.write import Skeleton
from optimizer.io.load import build_model
from optimizer.ops.traits import ELEMENTWISE, GLOBAL_POOLS, LAYOUT_OPS, POOLS, REDUCTIONS
from optimizer.shapes import find_contradiction

_WEIGHTED = frozenset(("Conv", "ConvTranspose", "Gemm"))
_LAYERS = _WEIGHTED | POOLS | {"BatchNormalization", "Clip", "InstanceNormalization", "LayerNormalization", "PRelu"}
_FULLY_INFERRED = (ELEMENTWISE | GLOBAL_POOLS | LAYOUT_OPS | REDUCTIONS) - _LAYERS | {
    *("Concat", "ConstantOfShape", "Expand", "Gather", "MatMul", "Pad", "Shape", "Slice", "Softmax", "Split"),
}  # fmt: skip
"""Shape inference finds every way in which the operands of these can fail to fit."""


def stacking_axes(skeleton: Skeleton, batch: Mapping[str, int]) -> list[int | None] | None:
    """For each output, the axis along which the results of single samples follow each other. None if unproven.

    `batch` has the dynamic axis of each input. The file is read afresh and at fixed sizes, so nothing that the rules
    assumed or inferred enters the proof.
    """
    models = (build_model(with_sizes(skeleton, dict.fromkeys(batch.items(), size))) for size in (MARKED_SIZE, 2, 1))
    flow = SampleFlow(many := next(models), batch, 1)
    affected = [node for node in many.graph.nodes if any(map(flow.depends_on_batch, node.reads()))]
    if None in (axes := flow.stacking_axes()) or not all(_takes_any_batch(node, flow) for node in affected):
        return None
    two, one = models
    declared = {info.name: info for info in (*skeleton.proto.graph.value_info, *skeleton.proto.graph.output)}
    results = {value for node in affected for value in node.outputs}
    for marked, double, single in zip(many.graph.values(), two.graph.values(), one.graph.values(), strict=True):
        if marked.name in declared and is_disproved(declared[marked.name], double):
            return None
        if marked in results and not (_is_scaled(marked, double, 2) and _is_scaled(marked, single, 1)):
            return None
    return None if find_contradiction(two) else axes


def _takes_any_batch(node: Node, flow: SampleFlow) -> bool:
    """A layer does if the batch leads its first input, and no other operand has a row for each of a sample's."""
    if node.unfamiliar or node.op not in _LAYERS:
        return not node.unfamiliar and node.op in _FULLY_INFERRED
    first, *others = node.reads()
    spread = [value.shape for value in others[node.op in _WEIGHTED :] if value.shape and value.rank == first.rank]
    is_alone = flow.axis_of(first) == 0 and not any(map(flow.depends_on_batch, others))
    return is_alone and all(shape[0] == 1 for shape in spread)


def _is_scaled(marked: Value, value: Value, size: int) -> bool:
    """Whether all that is known of a value at this batch size follows from that at the marked one, in proportion."""
    return marked.static_shape is not None and [value.shape, value.data] == [
        facts and tuple(n // MARKED_SIZE * size if isinstance(n, int) and n % MARKED_SIZE == 0 else n for n in facts)
        for facts in (marked.shape, marked.data)
    ]
