"""What it takes to compute a range of one axis of a node's result. Indices of that axis are called rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_shape

Direction: TypeAlias = Literal["rows", "channels"]


class Rows(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Builder(Protocol):
    """What makes the nodes of a tile."""

    def op(self, op: str, *inputs: Value, **attributes: Any) -> Value: ...
    def copy(self, node: Node, inputs: Sequence[Value | None], **attributes: Any) -> list[Value]: ...
    def integers(self, items: Sequence[int]) -> Value: ...
    def scalar(self, number: float, dtype: int) -> Value: ...
    def slice(self, value: Value, axis: int, rows: Rows) -> Value: ...
    def split(self, value: Value, axis: int, sizes: list[int]) -> list[Value]: ...
    def pad(self, value: Value, axis: int, before: int, after: int) -> Value: ...
    def reshape(self, value: Value, shape: list[int]) -> Value: ...


class Reach(NamedTuple):
    """The rows of an input that rows of the result depend on: each bound is (row * stride + offset) // factor."""

    axis: int
    stride: int = 1
    first: int = 0
    last: int = 0
    factor: int = 1
    least: int = 1
    """How many rows a tile that lies in the padding still has to be given."""
    once: bool = False
    """Whether each row goes to one tile only, which passes on what later tiles need of it."""

    @property
    def is_pointwise(self) -> bool:
        return self == Reach(self.axis)

    def start(self, row: int) -> int:
        return (row * self.stride + self.first) // self.factor

    def stop(self, row: int) -> int:
        return (row * self.stride + self.last) // self.factor

    def rows(self, wanted: Rows, size: int) -> Rows:
        start = min(max(self.start(wanted.start), 0), size - self.least)
        if self.once and wanted.start == 0:
            start = 0
        return Rows(start, max(min(self.stop(wanted.stop), size), self.least))


class Carry:
    """What a node's tiles pass on to each other."""

    rows_read: int = 0
    partial_sums: Value | None = None
    """They begin at the first row that the next tile is to give."""


class Tile(NamedTuple):
    """One copy of a node that is to be made."""

    builder: Builder
    node: Node
    inputs: list[Value | None]
    rows: Rows
    given: Rows
    """The rows that the first of the cut inputs holds."""
    carry: Carry

    def copy(self, **attributes: object) -> list[Value]:
        return self.builder.copy(self.node, self.inputs, **attributes)

    def cropped(self, result: Value, axis: int, first_row: int) -> list[Value]:
        """The tile's rows of a result that begins at `first_row`."""
        return [self.builder.slice(result, axis, Rows(self.rows.start - first_row, self.rows.stop - first_row))]


class Grid(NamedTuple):
    """The rows at which a tile should end: offset + n * step."""

    step: int = 1
    offset: int = 0


class Cut(NamedTuple):
    """One way to compute a node in tiles."""

    axis: int | None
    """The axis of the outputs; None if each tile gives a partial result, to be merged by `combine`."""
    size: int
    inputs: Mapping[int, Reach]
    """By position. Every tile reads the other inputs whole."""
    build: Callable[[Tile], list[Value]] = Tile.copy
    direction: Direction | None = None
    """None for ops that treat all axes alike."""
    grid: Grid = Grid()
    combine: str = "Add"
    keeps_op: bool = True
    """Whether a tile is a copy of the node with its inputs in place, which holds for an op that is only like it too."""

    @property
    def carries(self) -> bool:
        return any(reach.once for reach in self.inputs.values())


def aligned(node: Node, axis: int, positions: Iterable[int], direction: Direction | None = None) -> Cut:
    """Cut those of these inputs that, aligned with the result at their last axes, do not broadcast along `axis`."""
    shape, inputs = fixed_shape(node.output), {}
    for position in positions:
        if (value := node.optional_input(position)) is not None:
            own = len(fixed_shape(value)) - len(shape) + axis
            if own >= 0 and fixed_shape(value)[own] > 1:
                inputs[position] = Reach(own)
    return Cut(axis, shape[axis], inputs, direction=direction)


def along(node: Node, axis: int, source: int | None = None) -> Cut:
    """Cut the first input alone: on the same axis, or on `source`."""
    return Cut(axis, fixed_shape(node.output)[axis], {0: Reach(axis if source is None else source)})
