"""What it takes to compute a range of one axis of a node's result. Indices of that axis are called rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from optimizer.graph import Node, Value
from passes.tiling.emit.builder import Builder, Rows

Direction: TypeAlias = Literal["rows", "channels"]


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


@dataclass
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

    @property
    def carries(self) -> bool:
        return any(reach.once for reach in self.inputs.values())
