"""The ops that select, join or pad."""

import math
from collections.abc import Callable

from optimizer.graph import Graph, Node, Refusal, Value, require
from optimizer.graph.dims import Dim, Shape, unknown, unknown_shape, with_dim
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.graph.refusal import Contradiction
from optimizer.ops.arguments import (
    OPEN_ENDS,
    AxisSlice,
    axis_of,
    axis_slices,
    checked_axis,
    pad_amounts,
    pads_of,
    pads_operand,
    ranges_of,
    split_sizes,
)
from optimizer.ops.cuts import Cut, Reach, Tile, aligned, along
from optimizer.ops.elements import dims_operand, numbers, small_size
from optimizer.ops.equalities import agreed, common_size, note_equal
from optimizer.ops.floors import larger, note_floor, ordered, smaller
from optimizer.ops.registry import Op, register

_BEYOND_ANY_SIZE = 2**62


def _keeping_rank(rule: Callable[[Node], Shape]) -> Callable[[Node], Shape | None]:
    """Where the arguments are not known, the rank still is."""

    def infer(node: Node) -> Shape | None:
        try:
            return rule(node)
        except Contradiction:
            raise
        except Refusal:
            return unknown_shape(node.input().rank)

    return infer


def _slice(node: Node) -> Shape:
    shape = known_shape(node.input())
    for part in axis_slices(node):
        length = _slice_length(node.graph, part, shape[part.axis])
        shape = with_dim(shape, part.axis, unknown() if length is None else length)
    return shape


def _slice_length(graph: Graph, part: AxisSlice, size: Dim) -> Dim | None:
    if isinstance(size, int) and (indices := part.indices(size)) is not None:
        return len(indices)
    _, start, end, step = part
    if not isinstance(step, int):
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


def _cut_slice(node: Node, axis: int) -> Cut:
    ranges = ranges_of(node, but_whole=False)
    if axis not in ranges:
        return along(node, axis)
    step, first = ranges[axis].step, ranges[axis].indices(fixed_shape(node.input())[axis]).start
    require(step > 0, "it reverses the rows")

    def build(tile: Tile) -> list[Value]:
        starts, ends, steps = map(list, zip(*(ranges | {axis: (0, tile.given.length, step)}).values(), strict=True))
        return tile.copy(starts=starts, ends=ends, axes=list(ranges), steps=steps)

    return Cut(axis, fixed_shape(node.output)[axis], {0: Reach(axis, step, first, first)}, build, keeps_op=False)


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


def _split(node: Node) -> list[Shape | None]:
    shape, axis = known_shape(node.input()), axis_of(node)
    try:
        sizes = split_sizes(node, shape[axis])
    except Refusal:
        sizes = tuple(unknown() for _ in node.outputs)
    if all(isinstance(size, int) for size in (*sizes, shape[axis])):
        agreed(node, "the size of the axis and that of its parts", shape[axis], sum(sizes))
    return [with_dim(shape, axis, size) for size in sizes]


def _cut_concat_or_split(node: Node, axis: int) -> Cut:
    require(axis != axis_of(node), "it joins or splits along that axis")
    return aligned(node, axis, range(len(node.inputs)) if node.op == "Concat" else [0])


def _gather(node: Node) -> Shape:
    shape, indices, axis = known_shape(node.input(0)), node.input(1), axis_of(node)
    if small_size(indices) and (positions := numbers(indices)):
        needed = max(max(positions) + 1, -min(positions))
        if isinstance(size := shape[axis], int) and size < needed:
            raise Contradiction(f"it takes index {max(positions, key=abs)} of an axis of size {size}")
        note_floor(node, size, needed)
    return shape[:axis] + known_shape(indices) + shape[axis + 1 :]


def _gather_elements(node: Node) -> Shape | None:
    shape = node.input(1).shape
    return unknown_shape(node.input(0).rank) if shape is None else shape


def _gather_nd(node: Node) -> Shape | None:
    shape, (*outer, depth) = known_shape(node.input(0)), known_shape(node.input(1))
    return (*outer, *shape[node.attr("batch_dims", 0) + depth :]) if isinstance(depth, int) else None


def _scatter(node: Node) -> Shape | None:
    indices, updates = node.input(1).shape or (), node.input(2).shape or ()
    for pair in zip(indices[:-1] if node.op == "ScatterND" else indices, updates, strict=False):
        note_equal(node, *pair)
    return node.input().shape


def _pad(node: Node) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(known_shape(node.input()), pad_amounts(node), strict=True))


def _cut_pad(node: Node, axis: int) -> Cut:
    size, mode, pads = fixed_shape(node.input())[axis], node.attr("mode"), pads_of(node)
    begin, end = pads[axis]
    least = max(begin, end, 0) + 1 if mode == "reflect" else 1
    if (begin or end) and mode != "constant":
        require(mode != "wrap" and min(begin, end) >= 0 and least <= size, "its padding reads distant rows")

    def build(tile: Tile) -> list[Value]:
        own = begin if tile.rows.start < begin else 0, end if tile.rows.stop > begin + size else 0
        [padded] = tile.copy(pads=pads_operand([*pads[:axis], own, *pads[axis + 1 :]]), axes=None)
        return tile.cropped(padded, axis, tile.given.start + begin - own[0])

    return Cut(axis, size + begin + end, {0: Reach(axis, 1, -begin, -begin, least=least)}, build, keeps_op=False)


def _top_k(node: Node) -> list[Shape | None]:
    shape, [count] = known_shape(node.input()), dims_operand(node, "k") or ()
    axis = axis_of(node)
    if isinstance(count, int) and isinstance(size := shape[axis], int) and count > size:
        raise Contradiction(f"it takes the top {count} of {size}")
    return [with_dim(shape, axis, larger(node.graph, count, 0))] * 2


def _non_zero(node: Node) -> Shape:
    shape = node.input().static_shape
    return node.input().rank or unknown(), unknown(0, math.inf if shape is None else math.prod(shape))


register("Slice", Op(_keeping_rank(_slice), cut=_cut_slice))
register("Concat", Op(_concat, cut=_cut_concat_or_split))
register("Split", Op(_split, cut=_cut_concat_or_split))
register("Gather", Op(_gather))
register("GatherElements", Op(_gather_elements))
register("GatherND", Op(_gather_nd))
register("Scatter ScatterElements ScatterND", Op(_scatter))
register("Pad", Op(_keeping_rank(_pad), cut=_cut_pad))
register("TopK", Op(_top_k))
register("NonZero", Op(_non_zero))
