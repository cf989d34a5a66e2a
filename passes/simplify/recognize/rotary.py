"""Rotary position embeddings."""

from collections.abc import Iterator

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.arguments import axis_of, permutation
from optimizer.ops.traits import RESHAPES
from optimizer.rewrite import Context, Patch, require, rule

from ..pieces import piece_of
from .matching import expanded, require_op, require_private, scaling
from .pairs import Pairs, has_equal_pairs, joined, parted


@rule("Add")
def rotary_from_rotated_copy(add: Node, context: Context[None]) -> Patch | None:
    """x * cos + Concat(-x2, x1) * sin = RotaryEmbedding(x, cos, sin), where x = Concat(x1, x2)"""
    for (x, cos), (turned, sin) in _products(add):
        outer = joined(turned)
        negated = outer and _negated(outer.first)
        if not outer or not negated or not (pairs := parted(outer.second, negated)):
            continue
        if pairs.whole is not x or pairs.is_interleaved != outer.is_interleaved:
            continue
        require_private(add.input(0), add.input(1), turned, outer.first, *outer.inner)
        for table in (cos, sin):
            is_full = table.shape is not None and table.shape[-1:] == known_shape(x)[-1:]
            is_paired = is_full and has_equal_pairs(table, pairs.is_interleaved)
            require(is_paired, f"'{table.name}' is not known to hold the same angle for both features of a pair")
        return _rotate(add, pairs, cos, sin, context.is_asked_for)
    return None


@rule("Concat", *RESHAPES)
def rotary_from_rotated_pairs(join: Node, context: Context[None]) -> Patch | None:
    """Concat(x1 * cos - x2 * sin, x2 * cos + x1 * sin) = RotaryEmbedding(x, cos, sin), where x = Concat(x1, x2)"""
    if not join.input().made_by("Sub", "Concat") or not (outer := joined(join.output)):
        return None
    sub, add = outer.first.made_by("Sub"), outer.second.made_by("Add")
    if not (sub and add):
        return None
    for (first, cos), (second, sin) in _products(sub):
        pairs = parted(first, second) if ((second, cos), (first, sin)) in _products(add) else None
        if pairs and pairs.is_interleaved == outer.is_interleaved:
            require_private(*(node.input(index) for node in (sub, add) for index in (0, 1)))
            require_private(outer.first, outer.second, *outer.inner)
            return _rotate(join, pairs, cos, sin, context.is_asked_for)
    return None


@rule("Concat")
def rotary_on_leading_features(concat: Node) -> Patch | None:
    """Concat(RotaryEmbedding(x[..., :n]), x[..., n:]) = RotaryEmbedding(x, rotary_embedding_dim=n)"""
    rotary = concat.input().made_by("RotaryEmbedding")
    if not rotary or len(concat.inputs) != 2 or rotary.input().rank != 4 or axis_of(concat) != 3:
        return None
    if not concat.input().only_reader or not (whole := _cut_in_two(rotary.input(), concat.input(1))):
        return None
    patch, size = Patch(concat), rotary.attr("rotary_embedding_dim") or known_shape(rotary.input())[-1]
    return patch.replace_node(concat, patch.copy(rotary, [whole, *rotary.inputs[1:]], rotary_embedding_dim=size))


@rule("RotaryEmbedding")
def rotary_before_head_split(rotary: Node) -> Patch | None:
    """RotaryEmbedding(split_heads(x)) = split_heads(RotaryEmbedding(x, num_heads)), for Attention to take the split."""
    transpose = rotary.input().made_by("Transpose")
    reshape = transpose and transpose.input().made_by("Reshape")
    if not (transpose and reshape and transpose.output.only_reader and reshape.output.only_reader):
        return None
    joined_shape, shape = reshape.input().shape, reshape.output.shape
    if not joined_shape or not shape or len(joined_shape) != 3 or joined_shape[:2] != shape[:2]:
        return None
    if permutation(transpose) != (0, 2, 1, 3) or not isinstance(shape[2], int):
        return None
    patch = Patch(rotary)
    rotated = patch.copy(rotary, [reshape.input(), *rotary.inputs[1:]], num_heads=shape[2]).output
    split = patch.copy(reshape, [rotated, reshape.input(1)]).output
    return patch.replace_node(rotary, patch.copy(transpose, [split]))


def _products(node: Node) -> Iterator[tuple[tuple[Value, Value], tuple[Value, Value]]]:
    """Every way to read the node as `a * b` and `c * d`."""
    left, right = node.input(0).made_by("Mul"), node.input(1).made_by("Mul")
    if left and right:
        for one, other in ((left, right), (right, left))[: 2 if node.op == "Add" else 1]:
            for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)):
                yield (one.input(i), one.input(1 - i)), (other.input(j), other.input(1 - j))


def _negated(value: Value) -> Value | None:
    if neg := value.made_by("Neg"):
        return neg.input()
    scaled = scaling(value.producer)
    return scaled[0] if scaled and scaled[1] == -1 else None


def _cut_in_two(head: Value, tail: Value) -> Value | None:
    """The tensor that is `head` followed by `tail` on the last of its four axes."""
    if (split := head.made_by("Split")) and split.outputs == [head, tail]:
        return split.input() if axis_of(split) == 3 else None
    first, second = piece_of(head.producer), piece_of(tail.producer)
    if not first or not second or first.source is not second.source or not first.axis == second.axis == 3:
        return None
    return first.source if (first.start, first.stop, second.stop) == (0, second.start, second.size) else None


def _rotate(root: Node, pairs: Pairs, cos: Value, sin: Value, may_widen: bool) -> Patch | None:
    x, shape = pairs.whole, known_shape(pairs.whole)
    if len(shape) not in (3, 4):
        return None
    require(root.output.rank == len(shape), "its angles add axes to the tensor")
    tables = [(1,) * len(shape) + known_shape(table) for table in (cos, sin)]
    # The heads are the axis along which the angles stay the same.
    heads_axis = next((axis for axis in (-3, -2) if len(shape) == 4 and tables[0][axis] == tables[1][axis] == 1), None)
    require(heads_axis or len(shape) == 3, "its angles differ between heads")
    width = shape[-1] * (shape[2] if heads_axis == -2 else 1)
    require(isinstance(width, int), "its number of heads is dynamic", flag="--input-shape")
    widths = (shape[-1:], known_shape(pairs.first)[-1:])
    require(all(known_shape(table)[-1:] in widths for table in (cos, sin)), "it has not one angle for each pair")
    require_op("RotaryEmbedding", x)
    fits = shape[:-1] == known_shape(root.output)[:-1]
    require(fits or may_widen, f"widening '{x.name}' to its angles takes more nodes", opset=root.opset)
    patch = Patch(root)
    for table in {known_shape(table)[:-1]: table for table in (sin, cos)}.values():
        if known_shape(x)[:-1] != known_shape(root.output)[:-1]:  # the op does not broadcast it against the angles
            target = patch.op("Concat", patch.op("Shape", table, end=-1), np.ones(1, np.int64), axis=0)
            x = patch.op("Expand", x, target)
    caches = [_cache(patch, table, pairs._replace(whole=x), heads_axis) for table in (cos, sin)]
    interleaved = pairs.is_interleaved or None
    if heads_axis == -3:
        return patch.replace(root.output, patch.op("RotaryEmbedding", x, *caches, interleaved=interleaved))
    value = patch.op("Reshape", x, shape=[0, 0, width]) if heads_axis else x
    heads = shape[2] if heads_axis else 1
    value = patch.op("RotaryEmbedding", value, *caches, interleaved=interleaved, num_heads=heads)
    return patch.replace(root.output, patch.op("Reshape", value, shape=[0, 0, *shape[2:]]) if heads_axis else value)


def _cache(patch: Patch, table: Value, pairs: Pairs, heads_axis: int | None) -> Value:
    """The table as [batch, position, pair]: onnxruntime broadcasts none of the three."""
    size = known_shape(pairs.whole)[-1]
    if heads_axis and len(known_shape(table)) >= -heads_axis:
        table = patch.op("Squeeze", table, axes=[heads_axis])
    if known_shape(table)[-1] == size:
        end, step = (size, 2) if pairs.is_interleaved else (size // 2, 1)
        table = patch.op("Slice", table, starts=[0], ends=[end], axes=[-1], steps=[step])
    positions = 2 if heads_axis == -3 else 1
    return expanded(patch, table, [(pairs.whole, 0), (pairs.whole, positions), (table, -1)])
