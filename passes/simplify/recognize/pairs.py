"""Features that belong together in twos: the two halves of the last axis, or its even and odd places."""

from typing import NamedTuple

import numpy as np

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_dims
from optimizer.ops.arguments import axis_of, axis_slices, permutation, ranges_of, split_sizes
from optimizer.ops.traits import RESHAPES, UNARY

from ..facts import has_constant_operands
from .matching import scaling

_LONGEST_CHAIN = 12


class Pairs(NamedTuple):
    """`whole` holds the features of `first` and of `second`."""

    whole: Value
    first: Value
    second: Value
    is_interleaved: bool
    inner: list[Value]
    """The values between the whole and its parts."""


def joined(whole: Value) -> Pairs | None:
    """The two parts that a tensor was put together from."""
    reshape = whole.made_by(*RESHAPES)
    stacked = reshape.input() if reshape else whole
    concat = stacked.made_by("Concat")
    if not (concat and whole.shape and len(concat.inputs) == 2 and stacked.shape and _is_on_last_axis(concat)):
        return None
    parts = [concat.input(0), concat.input(1)]
    if parts[0].shape != parts[1].shape:
        return None
    if not reshape:
        return Pairs(whole, parts[0], parts[1], False, [])
    if stacked.shape[:-2] != whole.shape[:-1] or stacked.shape[-1] != 2:
        return None
    first, second = (view.input() if (view := part.made_by(*RESHAPES)) else part for part in parts)
    if not first.shape == second.shape == stacked.shape[:-1]:
        return None
    return Pairs(whole, first, second, True, [stacked, *parts])


def parted(first: Value, second: Value) -> Pairs | None:
    """The tensor whose two parts these are, in this order."""
    one, other = _part(first), _part(second)
    if not one or not other or one[0] is not other[0]:
        return None
    whole, inner = one[0], [*one[2], *other[2]]
    size = whole.shape[-1] if whole.shape else None
    if not isinstance(size, int) or size % 2 or not size:
        return None
    if (one[1], other[1]) == (range(size // 2), range(size // 2, size)) and not inner:
        return Pairs(whole, first, second, False, inner)
    if (one[1], other[1]) == (range(0, size, 2), range(1, size, 2)):
        return Pairs(whole, first, second, True, inner)
    return None


def _part(value: Value) -> tuple[Value, range, list[Value]] | None:
    """The tensor that `value` is cut from, the places on its last axis that are taken, and the values in between."""
    squeeze = value.made_by(*RESHAPES)
    cut = _cut(squeeze.input() if squeeze else value)
    if cut is None or value.shape is None:
        return None
    source, places = cut
    if source.rank == value.rank and not squeeze:
        return source, places, []
    # One column of a tensor that was reshaped to hold a pair in each row.
    fold = source.made_by(*RESHAPES)
    if not fold or source.shape != (*value.shape, 2) or len(places) != 1 or not (shape := fold.input().shape):
        return None
    if shape[:-1] != value.shape[:-1] or not isinstance(shape[-1], int):
        return None
    return fold.input(), range(places[0], shape[-1], 2), [source, *([squeeze.input()] if squeeze else [])]


def _cut(value: Value) -> tuple[Value, range] | None:
    node = value.made_by("Gather", "Slice", "Split")
    if not (node and has_constant_operands(node) and (shape := node.input().shape) and isinstance(shape[-1], int)):
        return None
    if node.op == "Slice":
        ranges = ranges_of(node)
        last = ranges.get(len(shape) - 1)
        return (node.input(), last.indices(shape[-1])) if last and len(ranges) == 1 and last.step > 0 else None
    if not _is_on_last_axis(node):
        return None
    if node.op == "Gather":
        index = node.input(1).const
        place = int(index.array().item()) % shape[-1] if index and index.size == 1 and len(index.shape) < 2 else None
        return None if place is None else (node.input(), range(place, place + 1))
    sizes, position = fixed_dims(split_sizes(node, shape[-1]), "its parts are dynamic"), node.outputs.index(value)
    return node.input(), range(shape[-1])[sum(sizes[:position]) : sum(sizes[: position + 1])]


def _is_on_last_axis(node: Node) -> bool:
    return node.input().rank is not None and axis_of(node) + 1 == node.input().rank


def has_equal_pairs(table: Value, is_interleaved: bool) -> bool:
    """Whether the two features of each pair on the last axis are proven to be equal."""
    axis = -1
    for _ in range(_LONGEST_CHAIN):
        if table.const is not None:
            array = np.moveaxis(table.const.array(), axis, 0)
            first, second = (array[::2], array[1::2]) if is_interleaved else np.split(array, 2)
            return bool(np.array_equal(first, second))
        node, shape = table.producer, table.shape
        if node is None or shape is None or not node.inputs or node.input().shape is None:
            return False
        if is_interleaved and axis == -1 and _doubles_each_feature(node):
            return True
        if node.op == "Concat":
            is_doubled = len(node.inputs) == 2 and node.input(0) is node.input(1)
            return is_doubled and not is_interleaved and axis_of(node) == len(shape) + axis
        if scaled := scaling(node):
            table = scaled[0]
        elif node.op == "Transpose":
            table, axis = node.input(), permutation(node)[axis] - len(shape)
        elif _keeps_features(node, axis):
            table = node.input()
        else:
            return False
    return False


def _keeps_features(node: Node, axis: int) -> bool:
    """Whether each row along `axis` of the result is one function, feature by feature, of such a row of the input."""
    source, shape = node.input().shape or (), node.output.shape or ()
    if node.op in RESHAPES or node.op == "Expand":
        return source[axis:] == shape[axis:]
    if node.op == "Gather":
        return axis_of(node) < len(source) + axis
    if node.op == "Slice":
        return all(part.axis != len(source) + axis for part in axis_slices(node))
    return node.op in UNARY


def _doubles_each_feature(node: Node) -> bool:
    if node.op not in RESHAPES or (node.input().shape or ())[-1:] != (2,):
        return False
    spread = node.input().made_by("Concat", "Expand", "Tile")
    if not spread or (spread.input().shape or ())[-1:] != (1,):
        return False
    return spread.op != "Concat" or (len(spread.inputs) == 2 and spread.input(0) is spread.input(1))
