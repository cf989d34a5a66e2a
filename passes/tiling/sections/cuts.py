"""The cuts that a node really has: those of its op's entry that hold for its sizes, type and surroundings."""

from optimizer.graph import Node, Refusal, require
from optimizer.graph.operands import fixed_shape
from optimizer.graph.tensor import WIDE_FLOATS
from optimizer.ops.analyses.rounding import require_no_tie_after
from optimizer.ops.cuts import Cut
from optimizer.ops.features import require_familiar
from optimizer.ops.registry import OPS
from optimizer.ops.standard.products import ATTENTION_WINDOWS


def cuts_of(node: Node) -> tuple[list[Cut], str]:
    """Every cut of a node, and the reason why its longest axis that has none has none."""
    entry = OPS[node.op]
    if entry.cut is None:
        return [], f"{node.op} cannot be computed in tiles"
    try:
        require_familiar(node, ATTENTION_WINDOWS)
        for value in (*node.reads(), *(value for value in node.outputs if value.name)):
            require(value.const is not None or 0 not in fixed_shape(value), f"'{value.name}' is empty")
        shapes = {value.shape for value in node.outputs if value.name}
        is_uniform = "::" in node.op and len(shapes) == 1 and node.output.name
        require(is_uniform or node.op == "Split" or not any(v.name for v in node.outputs[1:]), "it has several outputs")
    except Refusal as refusal:
        return [], refusal.reason
    cuts, reason, shape = [], "", fixed_shape(node.output)
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        try:
            cuts += [entry.cut(node, axis)] if shape[axis] > 1 else []
        except Refusal as refusal:
            reason = refusal.reason
    try:
        cuts += _merging(node, entry.partial_cuts(node)) if entry.partial_cuts else []
    except Refusal as refusal:
        reason = refusal.reason
    return cuts, reason


def _merging(node: Node, cuts: list[Cut]) -> list[Cut]:
    require(node.opset >= 8, "merging partial results needs opset 8", flag="--opset")
    require(node.output.dtype in WIDE_FLOATS, "partial sums of its type lose precision")
    if any(cut.combine == "Add" for cut in cuts):
        require_no_tie_after(node.output)
    return [cut for cut in cuts if cut.size > 1]
