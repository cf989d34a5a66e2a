"""Shapes of the ops that select, join or pad."""

import math
from typing import NamedTuple

from optimizer.graph import Refusal
from optimizer.graph.dims import Dim, Shape, unknown
from optimizer.graph.ir import Graph, Node
from optimizer.graph.operands import known_shape
from optimizer.ops.elements import dims_operand, numbers, numbers_operand, small_size
from optimizer.ops.equalities import agreed, common_size, note_equal
from optimizer.ops.floors import larger, note_floor, ordered, smaller
from optimizer.shapes.facts import Contradiction, checked_axis, shape_rule, unknown_shape, with_dim

OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""What exporters write for "to the end", and onnxruntime reads as that."""
_BEYOND_ANY_SIZE = 2**62


class AxisSlice(NamedTuple):
    axis: int
    start: Dim
    end: Dim
    step: Dim

    def indices(self, size: int) -> range | None:
        """The indices that are taken, if the bounds are numbers on which runtimes agree."""
        _, start, end, step = self
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step):
            return None
        if step < 0 and end in OPEN_ENDS:
            return None
        return range(size)[max(start, -size) : end : step]


def axis_slices(node: Node, rank: int) -> list[AxisSlice]:
    starts, ends = dims_operand(node, "starts") or (), dims_operand(node, "ends") or ()
    axes = numbers_operand(node, "axes") or range(len(starts))
    steps = dims_operand(node, "steps") or (1,) * len(starts)
    return [AxisSlice(checked_axis(axis, rank), *rest) for axis, *rest in zip(axes, starts, ends, steps, strict=True)]


@shape_rule("Slice")
def _slice(node: Node) -> Shape | None:
    shape = known_shape(node.input())
    try:
        parts = axis_slices(node, len(shape))
    except Refusal:
        return unknown_shape(len(shape))
    for part in parts:
        length = _slice_length(node.graph, part, shape[part.axis])
        shape = with_dim(shape, part.axis, unknown() if length is None else length)
    return shape


def _slice_length(graph: Graph, part: AxisSlice, size: Dim) -> Dim | None:
    if isinstance(size, int) and (indices := part.indices(size)) is not None:
        return len(indices)
    _, start, end, step = part
    if not isinstance(step, int) or step == 0:
        return None
    if step < 0:
        is_whole = (start == -1 or ordered(graph, size, start)) and ordered(graph, end, -_BEYOND_ANY_SIZE)
        return (size - step - 1) // -step if is_whole else None
    if end in OPEN_ENDS or ordered(graph, _BEYOND_ANY_SIZE, end):
        stop = size
    elif ordered(graph, 0, end):
        stop = smaller(graph, end, size)
    elif ordered(graph, end, -1):
        stop = size + end
    else:
        return None
    if start == 0 and ordered(graph, 0, end):
        span = stop
    elif ordered(graph, 0, start):
        span = larger(graph, stop - start, 0)
    elif ordered(graph, start, -_BEYOND_ANY_SIZE):
        span = larger(graph, stop, 0)
    elif ordered(graph, start, -1):
        span = larger(graph, smaller(graph, stop, stop - size - start), 0)
    else:
        return None
    return (span + step - 1) // step


@shape_rule("Concat")
def _concat(node: Node) -> Shape | None:
    values = node.reads()
    # onnxruntime lets an empty input have any other sizes.
    shapes = [value.shape for value in values if value.shape is not None]
    if not shapes:
        return None
    full = [shape for shape in shapes if 0 not in shape] or shapes
    axis = checked_axis(node.attr("axis", 1), len(full[0]))
    if any(len(shape) != len(full[0]) for shape in full):
        raise Contradiction("its inputs differ in rank")
    length = sum(shape[axis] for shape in shapes) if len(shapes) == len(values) else unknown()
    # So a part that may be empty proves nothing of other tensors. It is usually a cache, with the new part after it.
    filled = [shape for shape in full if ordered(node.graph, 1, shape[axis])]
    result = list((filled or full)[-1])
    for index, dims in enumerate(zip(*full, strict=True)):
        if index == axis:
            continue
        what = f"the sizes of axis {index}"
        if isinstance(size := common_size(what, *dims), int):
            result[index] = agreed(node, what, size, *dims)
        elif filled:
            result[index] = agreed(node, what, *(shape[index] for shape in filled))
    return with_dim(result, axis, length)


def split_sizes(node: Node, size: Dim) -> Shape:
    if sizes := dims_operand(node, "split"):
        return tuple(larger(node.graph, each, 0) for each in sizes)
    count = len(node.outputs)
    if "num_outputs" not in node.attrs:
        return (size // count,) * count
    chunk = (size + count - 1) // count
    return (chunk,) * (count - 1) + (size - chunk * (count - 1),)


@shape_rule("Split")
def _split(node: Node) -> list[Shape | None]:
    shape = known_shape(node.input())
    axis = checked_axis(node.attr("axis", 0), len(shape))
    try:
        sizes = split_sizes(node, shape[axis])
    except Refusal:
        sizes = tuple(unknown() for _ in node.outputs)
    if all(isinstance(size, int) for size in (*sizes, shape[axis])):
        agreed(node, "the size of the axis and that of its parts", shape[axis], sum(sizes))
    return [with_dim(shape, axis, size) for size in sizes]


@shape_rule("Gather")
def _gather(node: Node) -> Shape:
    shape, indices = known_shape(node.input(0)), node.input(1)
    axis = checked_axis(node.attr("axis"), len(shape))
    if small_size(indices) and (positions := numbers(indices)):
        needed = max(max(positions) + 1, -min(positions))
        if isinstance(size := shape[axis], int) and size < needed:
            raise Contradiction(f"it takes index {max(positions, key=abs)} of an axis of size {size}")
        note_floor(node, size, needed)
    return shape[:axis] + known_shape(indices) + shape[axis + 1 :]


@shape_rule("GatherElements")
def _gather_elements(node: Node) -> Shape | None:
    shape = node.input(1).shape
    return unknown_shape(node.input(0).rank) if shape is None else shape


@shape_rule("GatherND")
def _gather_nd(node: Node) -> Shape | None:
    shape, (*outer, depth) = known_shape(node.input(0)), known_shape(node.input(1))
    return (*outer, *shape[node.attr("batch_dims", 0) + depth :]) if isinstance(depth, int) else None


@shape_rule("Scatter", "ScatterElements", "ScatterND")
def _scatter(node: Node) -> Shape | None:
    indices, updates = node.input(1).shape or (), node.input(2).shape or ()
    for pair in zip(indices[:-1] if node.op == "ScatterND" else indices, updates, strict=False):
        note_equal(node, *pair)
    return node.input().shape


@shape_rule("Pad")
def _pad(node: Node) -> Shape | None:
    shape = list(known_shape(node.input()))
    try:
        pads, axes = dims_operand(node, "pads"), numbers_operand(node, "axes")
    except Refusal:
        pads = axes = None
    if pads is None:
        return unknown_shape(len(shape))
    half = len(pads) // 2
    for axis, begin, end in zip(range(len(shape)) if axes is None else axes, pads[:half], pads[half:], strict=True):
        shape[checked_axis(axis, len(shape))] += begin + end
    return tuple(shape)


@shape_rule("TopK")
def _top_k(node: Node) -> list[Shape | None]:
    shape, [count] = known_shape(node.input()), dims_operand(node, "k") or ()
    axis = checked_axis(node.attr("axis"), len(shape))
    if isinstance(count, int) and isinstance(size := shape[axis], int) and count > size:
        raise Contradiction(f"it takes the top {count} of {size}")
    return [with_dim(shape, axis, larger(node.graph, count, 0))] * 2


@shape_rule("NonZero")
def _non_zero(node: Node) -> Shape:
    shape = node.input().static_shape
    return node.input().rank or unknown(), unknown(0, math.inf if shape is None else math.prod(shape))
