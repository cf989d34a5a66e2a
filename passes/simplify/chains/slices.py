"""Slices, Gathers, Splits, Concats and Pads that add up to fewer nodes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from optimizer.graph import Dim, Graph, Node, Value
from optimizer.graph.operands import known_shape, operand
from optimizer.ops.arguments import TO_THE_END, IndexRange, axis_of, pads_of, pads_operand, ranges_of
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule, require, rule
from optimizer.rewrite.patch import replace_with_copy, replace_with_op

from ..facts import has_constant_operands, private_producer
from ..pieces import Piece, make_slice, piece_of

_MAX_OPERANDS = 64  # of a Concat that is searched for each of its readers


@rule("Slice")
def merge_nested_slices(node: Node) -> Patch | None:
    """x[a:b][c:d] = x[a+c:min(b, a+d)], and x[a:b][:, c:d] = x[a:b, c:d]."""
    inner = private_producer(node, 0, "Slice")
    if inner is None or not (has_constant_operands(node) and has_constant_operands(inner)):
        return None
    ranges, shape = ranges_of(inner), inner.input(0).shape
    for axis, bounds in ranges_of(node).items():
        ranges[axis] = _composed(ranges[axis], bounds, shape[axis] if shape else None) if axis in ranges else bounds
    patch = Patch(node)
    return patch.replace(node.output, make_slice(patch, inner.input(0), ranges))


def _composed(first: IndexRange, second: IndexRange, size: Dim | None) -> IndexRange:
    require(min(first.step, second.step) > 0, "one of two Slices of the same axis runs backwards")
    if isinstance(size, int):
        taken = first.indices(size)[second.start : second.end : second.step]
        return IndexRange(taken[0], taken[-1] + 1, min(taken.step, size)) if taken else IndexRange(0, 0)
    is_plain = first.step == second.step == 1 and min(first.start, second.start) >= 0
    if is_plain and first.start + second.start < TO_THE_END:
        start = first.start + second.start
        if second.end >= TO_THE_END:
            return IndexRange(start, first.end)
        if first.end >= TO_THE_END and second.end < 0:
            return IndexRange(start, second.end)
        if min(first.end, second.end) >= 0:
            return IndexRange(start, min(first.end, first.start + second.end))
    raise Refusal("the bounds of two Slices of the same axis depend on its dynamic size")


@rule(*RESHAPES)
def slice_to_gather(node: Node) -> Patch | None:
    """Squeeze(x[i:i+1]) = Gather(x, i)."""
    piece = piece_of(private_producer(node, 0, "Slice", "Gather"))
    if piece is None or piece.stop - piece.start != 1:
        return None
    shape = known_shape(piece.source)
    if node.output.shape != shape[: piece.axis] + shape[piece.axis + 1 :]:
        return None
    return replace_with_op(node, "Gather", piece.source, np.array(piece.start, np.int64), axis=piece.axis)


@rule("Unsqueeze")
def keep_gathered_axis(node: Node) -> Patch | None:
    """Unsqueeze(Gather(x, i)) = Gather(x, [i]) for a constant scalar i."""
    gather = private_producer(node, 0, "Gather")
    index = gather.input(1).const if gather else None
    if gather is None or index is None or index.shape != () or (rank := gather.input(0).rank) is None:
        return None
    if operand(node, "axes") not in ((axis_of(gather),), (axis_of(gather) - rank,)):
        return None
    patch = Patch(node)
    return patch.replace_node(node, patch.copy(gather, [gather.input(0), index.reshaped((1,))]))


@rule("Slice", "Gather")
def pick_concat_operand(node: Node) -> Patch | None:
    """Concat(x, y)[:len(x)] = x."""
    concat = node.input(0).made_by("Concat")
    piece = piece_of(node) if concat and len(concat.inputs) <= _MAX_OPERANDS else None
    if concat is None or piece is None or piece.axis != axis_of(concat):
        return None
    start = 0
    for value in filter(None, concat.inputs):
        size = known_shape(value)[piece.axis]
        if not isinstance(size, int):
            break
        if (start, start + size) == (piece.start, piece.stop):
            return Patch(node).replace(node.output, value)
        start += size
    return None


@rule("Split")
def cancel_concat_and_split(node: Node) -> Patch | None:
    """Split(Concat(x, y)) = x, y if it splits where they were joined."""
    concat = node.input(0).made_by("Concat")
    if concat is None or len(concat.inputs) != len(node.outputs) or axis_of(concat) != axis_of(node):
        return None
    axis, pairs = axis_of(node), zip(node.outputs, concat.reads(), strict=True)
    is_at_joints = all(known_shape(part)[axis] == known_shape(value)[axis] for part, value in pairs)
    return Patch(node).replace_each(node.outputs, concat.reads()) if is_at_joints else None


def _is_absorbed(concat: Node, reader: Node | None) -> bool:
    if reader is None or not concat.op == reader.op == "Concat" or len(concat.output.uses) != 1:
        return False
    rank = concat.output.rank
    difference = concat.attr("axis") - reader.attr("axis")
    return concat.graph is reader.graph and (difference == 0 or abs(difference) == rank)


@rule("Concat")
def merge_concats(node: Node) -> Patch | None:
    """Concat(Concat(x, y), z) = Concat(x, y, z) along one axis."""
    if node.opset < 4 or _is_absorbed(node, node.output.only_reader):
        return None  # the outermost one takes the whole tree at once
    operands, pending = [], node.reads()[::-1]
    while pending:
        value = pending.pop()
        if value.producer and _is_absorbed(value.producer, node):
            pending += reversed(value.producer.reads())
        else:
            operands.append(value)
    return replace_with_copy(node, operands) if operands != node.reads() else None


@rule("Concat")
def rejoin_split(node: Node) -> Patch | None:
    """Concat(Split(x)) = x, also among other operands, if the Split then goes."""
    operands: list[Value | None] = []
    for split, group in groupby(node.inputs, lambda value: value.made_by("Split") if value else None):
        parts = list(group)
        is_whole = split is not None and len(parts) > 1 and parts == split.outputs and axis_of(split) == axis_of(node)
        # Beside a Split that stays, the Concat would copy as much as before, and OpenVINO could not work in place.
        is_gain = len(parts) == len(node.inputs) or all(part and part.only_reader is node for part in parts)
        operands += [split.input(0)] if split and is_whole and is_gain else parts
    return _with_fewer_operands(Patch(node), node, operands)


@rule("Concat")
def rejoin_slices(node: Node) -> Patch | None:
    """Concat(x[a:b], x[b:c]) = x[a:c], also among other operands."""
    runs: list[tuple[Piece | None, list[Value]]] = []
    for value in filter(None, node.inputs):
        piece = piece_of(value.producer)
        piece = piece if piece and piece.axis == axis_of(node) else None
        last = runs[-1][0] if runs else None
        if piece and last and last.source is piece.source and last.stop == piece.start:
            runs[-1][1].append(value)
            runs[-1] = last._replace(stop=piece.stop), runs[-1][1]
        else:
            runs.append((piece, [value]))
    patch = Patch(node)
    operands: list[Value | None] = []
    for piece, values in runs:
        if piece and len(values) > 1 and piece.stop - piece.start == piece.size:
            operands.append(piece.source)
        elif piece and len(values) > 1 and all(len(value.uses) == 1 for value in values):
            operands.append(make_slice(patch, piece.source, {piece.axis: IndexRange(piece.start, piece.stop)}))
        else:
            operands += values
    return _with_fewer_operands(patch, node, operands)


def _with_fewer_operands(patch: Patch, concat: Node, operands: list[Value | None]) -> Patch | None:
    # Tiling reads a piece through its Split on purpose: a Split that ran later would keep the whole tensor alive.
    if len(operands) == len(concat.inputs) or concat.mark is not None:
        return None
    only = operands[0] if len(operands) == 1 else None
    return patch.replace(concat.output, only or patch.copy(concat, operands).output)


@rule("Pad")
def merge_pads(node: Node) -> Patch | None:
    """Pad(Pad(x, p), q) = Pad(x, p + q) for one constant."""
    inner = private_producer(node, 0, "Pad")
    if inner is None or not node.attr("mode") == inner.attr("mode") == "constant":
        return None
    fill, inner_fill = (operand(each, "constant_value", 0) for each in (node, inner))
    require(fill == inner_fill, "the two pad with different values")
    first, second = pads_of(inner), pads_of(node)
    require(min(pads_operand(first + second), default=0) >= 0, "one of the two crops")
    pads = pads_operand([(a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True)])
    return replace_with_copy(node, [inner.input(0), *node.inputs[1:3]], pads=pads)


@graph_rule
def slices_to_split(graph: Graph, context: Context[None]) -> Iterator[Patch | Refusal]:
    """x[:a], x[a:b], x[b:] = Split(x), for Slices or Gathers that cover an axis exactly."""
    groups: dict[tuple[Value, int], list[tuple[Piece, Node]]] = defaultdict(list)
    for node in graph.nodes:
        # Pieces of shapes and of constants are left to folding.
        if (piece := piece_of(node)) and piece.source.data is None and piece.source.const is None:
            groups[piece.source, piece.axis].append((piece, node))
    for (_, axis), group in groups.items():
        by_start = {piece.start: (piece, node) for piece, node in group if piece.stop - piece.start < piece.size}
        parts, reached = [], 0
        while reached in by_start:
            parts.append(by_start[reached])
            reached = parts[-1][0].stop
        if reached == group[0][0].size:
            first = group[0][1]
            patch, sizes = Patch(first), [piece.stop - piece.start for piece, _ in parts]
            split = patch.node("Split", first.input(0), outputs=len(parts), axis=axis, split=sizes)
            yield patch.replace_each([node.output for _, node in parts], split.outputs)


MERGE_SLICES = Pass(
    name="merge-slices",
    summary="Merge and cancel Slices, Gathers, Splits, Concats and Pads.",
    rules=[
        merge_nested_slices,
        slice_to_gather,
        keep_gathered_axis,
        pick_concat_operand,
        cancel_concat_and_split,
        merge_concats,
        rejoin_split,
        rejoin_slices,
        merge_pads,
        slices_to_split,
    ],
    helps="Where indexing, `chunk` or `stack` in the source model became one node for each piece.",
    example=("a = Slice(x, 0, 32)\nb = Slice(x, 32, 64)", "a, b = Split(x)"),
)
