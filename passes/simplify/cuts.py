"""What a Slice or a Gather of constant indices takes from its input."""

from typing import NamedTuple

from optimizer.graph import Dim, Node, Value
from optimizer.graph.operands import operand
from optimizer.rewrite import Patch, Refusal, require
from passes.simplify.facts import axis_of, has_constant_operands, positive_axes

TO_THE_END = 2**31 - 1
"""Exporters write this, or anything larger, for an open end."""


class Cut(NamedTuple):
    start: int
    end: int
    step: int = 1

    def indices(self, size: int) -> range:
        """For a positive step only: Python and ONNX clamp the bounds of a negative one differently."""
        return range(size)[self.start : self.end : self.step]

    def keeps_all(self, size: Dim | None) -> bool:
        if self.step > 0 and isinstance(size, int):
            return len(self.indices(size)) == size
        return self.start == 0 and self.end >= TO_THE_END and self.step == 1


class Piece(NamedTuple):
    """`source[start:stop]` along one axis, whose size is fixed."""

    source: Value
    axis: int
    start: int
    stop: int
    size: int


def cuts_of(node: Node) -> dict[int, Cut]:
    """A Slice's cuts by axis, without those that keep everything."""
    starts, ends, source = operand(node, "starts"), operand(node, "ends"), node.input(0)
    axes = positive_axes(operand(node, "axes", range(len(starts))), source.rank)
    steps = operand(node, "steps", [1] * len(starts))
    require(len(set(axes)) == len(starts) == len(ends) == len(steps) and all(steps), "its bounds are malformed")
    cuts = dict(zip(axes, map(Cut, starts, ends, steps), strict=True))
    return {axis: cut for axis, cut in cuts.items() if not cut.keeps_all(source.shape[axis] if source.shape else None)}


def make_slice(patch: Patch, source: Value, cuts: dict[int, Cut]) -> Value:
    if not cuts:
        return source
    starts, ends, steps = zip(*cuts.values(), strict=True)
    return patch.op(
        "Slice", source, starts=starts, ends=ends, axes=list(cuts), steps=None if set(steps) == {1} else steps
    )


def piece_of(node: Node | None) -> Piece | None:
    """The one contiguous, non-empty range that a Slice or Gather takes, if that is all it does."""
    if node is None or node.op not in ("Slice", "Gather") or not has_constant_operands(node):
        return None
    try:
        return _sliced_piece(node) if node.op == "Slice" else _gathered_piece(node)
    except Refusal:
        return None


def _sliced_piece(node: Node) -> Piece | None:
    source, cuts = node.input(0), cuts_of(node)
    if len(cuts) != 1 or source.shape is None:
        return None
    ((axis, cut),) = cuts.items()
    size = source.shape[axis]
    if not isinstance(size, int) or cut.step != 1 or not (taken := cut.indices(size)):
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
