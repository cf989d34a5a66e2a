"""Reductions and the reshapes around them."""

from optimizer.graph import Node
from optimizer.graph.operands import known_shape
from optimizer.graph.tensor import WIDE_FLOATS
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import reduced_axes
from optimizer.ops.traits import REDUCTIONS, RESHAPES
from optimizer.rewrite import Patch, require_no_step_after, rule
from optimizer.rewrite.patch import replace_with_copy

from ..facts import has_constant_operands, private_producer


def _is_settled(reduction: Node) -> bool:
    return has_constant_operands(reduction) and reduction.input(0).shape is not None


@rule(*RESHAPES)
def absorb_into_keepdims(node: Node) -> Patch | None:
    """Unsqueeze(Reduce(x, keepdims=0)) = Reduce(x, keepdims=1), and the reverse with Squeeze."""
    inner = private_producer(node, 0, *REDUCTIONS)
    if inner is None or not _is_settled(inner):
        return None
    reduced, keep = reduced_axes(inner), not inner.attr("keepdims")
    dims = enumerate(known_shape(inner.input(0)))
    if node.output.shape != tuple(1 if axis in reduced else dim for axis, dim in dims if keep or axis not in reduced):
        return None
    patch = Patch(node)
    return patch.replace_node(node, patch.copy(inner, keepdims=int(keep), axes=reduced)) if reduced else None


@rule("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
def merge_reductions(node: Node) -> Patch | None:
    """Reduce(Reduce(x, a), b) = Reduce(x, a and b) for a sum, mean, minimum or maximum over adjacent axes."""
    inner = private_producer(node, 0, node.op)
    if inner is None or node.attr("keepdims") != inner.attr("keepdims") or not all(map(_is_settled, (node, inner))):
        return None
    if node.op in ("ReduceMean", "ReduceSum") and node.output.dtype not in WIDE_FLOATS:
        return None  # each step rounds
    first = reduced_axes(inner)
    rank = len(known_shape(inner.input(0)))
    remaining = [axis for axis in range(rank) if inner.attr("keepdims") or axis not in first]
    axes = sorted({*first, *(remaining[axis] for axis in reduced_axes(node))})
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None  # runtimes are slow on scattered axes
    if node.op in ("ReduceMean", "ReduceSum"):
        require_no_step_after(node.output)
    require_zero_sign_unread(node.output)
    return replace_with_copy(node, [inner.input(0)], axes=axes)
