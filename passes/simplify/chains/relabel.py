"""Copying a node so that it does the same work on tensors whose axes have moved."""

from collections.abc import Mapping, Sequence

from optimizer.graph import Node, Value
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import axis_of, pads_of, pads_operand, ranges_of, reduced_axes
from optimizer.ops.traits import BROADCASTING, REDUCTIONS, UNARY
from optimizer.rewrite import Patch, require, require_no_step_after

from ..facts import has_constant_operands
from ..pieces import make_slice

_ALONG_ONE_AXIS = ("Concat", "LogSoftmax", "Softmax", "Split")
_SUMMING = (REDUCTIONS | {"LogSoftmax", "Softmax"}) - {"ReduceMax", "ReduceMin"}
"""Runtimes add in an order that depends on the layout."""


def data_inputs(node: Node) -> list[Value]:
    """The inputs that would have to move with the result's axes. Empty if the node cannot be copied like that."""
    if node.op in BROADCASTING or node.op == "Concat":
        return [value for value in node.inputs if value] if node.opset >= 7 else []
    if node.op in ("LogSoftmax", "Softmax"):
        movable = node.opset >= 13  # before that, it flattens all axes from `axis` on
    elif node.op in REDUCTIONS:
        movable = bool(node.attr("keepdims")) and has_constant_operands(node)
    elif node.op in ("Pad", "Slice"):
        movable = has_constant_operands(node)
    else:
        movable = node.op in UNARY or node.op == "Split"
    return [node.input(0)] if movable else []


def copy_with_axes(patch: Patch, node: Node, data: Sequence[Value], axes: Mapping[int, int], rank: int) -> list[Value]:
    """The results of `node` on `data`, which has this rank and has the node's axis `a` at `axes[a]`."""
    inputs = [*data, *node.inputs[len(data) :]]
    if node.op in _SUMMING:
        require_no_step_after(node.output)
    elif node.op in ("Max", "Min", "ReduceMax", "ReduceMin"):  # which of two zeros wins depends on the layout
        require_zero_sign_unread(node.output)
    if node.op == "Slice":
        ranges = ranges_of(node)
        require(ranges.keys() <= axes.keys(), "it slices an axis of size 1")
        return [make_slice(patch, data[0], {axes[axis]: bounds for axis, bounds in ranges.items()})]
    if node.op == "Pad":
        pads = {axis: pair for axis, pair in enumerate(pads_of(node)) if any(pair)}
        require(pads.keys() <= axes.keys(), "it pads an axis of size 1")
        moved = {axes[axis]: pair for axis, pair in pads.items()}
        pairs = [moved.get(axis, (0, 0)) for axis in range(rank)]
        return patch.copy(node, inputs[:3], pads=pads_operand(pairs)).outputs
    if node.op in REDUCTIONS and (reduced := reduced_axes(node)):
        return patch.copy(node, inputs, axes=sorted(axes[axis] for axis in reduced)).outputs
    if node.op in _ALONG_ONE_AXIS:
        return patch.copy(node, inputs, axis=axes[axis_of(node)]).outputs
    return patch.copy(node, inputs).outputs
