"""What a Slice or a Gather of constant indices takes from its input."""

from typing import NamedTuple

from optimizer.graph import Node, Value
from optimizer.ops.arguments import IndexRange, axis_of, ranges_of
from optimizer.rewrite import Patch, Refusal

from .facts import has_constant_operands


class Piece(NamedTuple):
    """`source[start:stop]` along one axis, whose size is fixed."""

    source: Value
    axis: int
    start: int
    stop: int
    size: int


def make_slice(patch: Patch, source: Value, ranges: dict[int, IndexRange]) -> Value:
    if not ranges:
        return source
    starts, ends, steps = zip(*ranges.values(), strict=True)
    unless_unit = None if set(steps) == {1} else steps
    return patch.op("Slice", source, starts=starts, ends=ends, axes=list(ranges), steps=unless_unit)


def piece_of(node: Node | None) -> Piece | None:
    """The one contiguous, non-empty range that a Slice or Gather takes, if that is all it does."""
    if node is None or node.op not in ("Slice", "Gather") or not has_constant_operands(node):
        return None
    try:
        return _sliced_piece(node) if node.op == "Slice" else _gathered_piece(node)
    except Refusal:
        return None


def _sliced_piece(node: Node) -> Piece | None:
    source, ranges = node.input(0), ranges_of(node)
    if len(ranges) != 1 or source.shape is None:
        return None
    ((axis, bounds),) = ranges.items()
    size = source.shape[axis]
    if not isinstance(size, int) or bounds.step != 1 or not (taken := bounds.indices(size)):
        return None
    return Piece(source, axis, taken.start, taken.stop, size)


def _gathered_piece(node: Node) -> Piece | None:
    source, indices = node.input(0), node.input(1).const
    if source.shape is None or indices is None or len(indices.shape) != 1:
        return None
    axis = axis_of(node)
    size = source.shape[axis]
    if not isinstance(size, int) or not 0 < indices.size <= size:
        return None
    taken = [index + size if index < 0 else index for index in indices.array().tolist()]
    start, stop = taken[0], taken[0] + len(taken)
    is_range = start >= 0 and stop <= size and taken == list(range(start, stop))
    return Piece(source, axis, start, stop, size) if is_range else None
