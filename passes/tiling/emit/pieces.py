"""A tensor that exists only as pieces along one axis."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

from optimizer.graph import Value
from optimizer.graph.operands import fixed_shape, fixed_size
from optimizer.ops.cuts import Rows

from .builder import TileBuilder


class Pieces:
    """Pieces are divided by Split, never by Slice: a Slice that a runtime puts off would keep the whole piece alive."""

    def __init__(self, builder: TileBuilder, axis: int) -> None:
        self.axis = axis
        self.wanted_bounds: Sequence[int] = ()
        """The rows at which readers will begin or end, in order."""
        self._builder = builder
        self._bounds = [0]
        self._parts: list[Value] = []
        self._taken: dict[Rows, Value] = {}

    def append(self, part: Value, rows: Rows) -> None:
        self._bounds.append(rows.stop)
        self._parts.append(part)
        self._taken = {rows: part}
        self._divide(len(self._parts) - 1)

    def restart(self, row: int, wanted_bounds: Sequence[int]) -> None:
        """Drop all pieces. The next one begins at `row`."""
        self._bounds, self._parts, self.wanted_bounds = [row], [], wanted_bounds

    def take(self, rows: Rows) -> Value:
        if rows not in self._taken:
            self._divide(bisect_right(self._bounds, rows.start) - 1)
            self._divide(bisect_left(self._bounds, rows.stop) - 1)
            parts = self._parts[bisect_left(self._bounds, rows.start) : bisect_left(self._bounds, rows.stop)]
            self._taken[rows] = self._builder.concat(parts, self.axis)
        return self._taken[rows]

    def end_step(self) -> None:
        """Forget the copies made so far, which would otherwise stay alive beside their pieces."""
        self._taken = {}

    def join(self) -> Value:
        return self._builder.concat(self._parts, self.axis)

    def _divide(self, index: int) -> None:
        start, stop = self._bounds[index : index + 2]
        inner = self.wanted_bounds[bisect_right(self.wanted_bounds, start) : bisect_left(self.wanted_bounds, stop)]
        if inner:
            sizes = [after - before for before, after in pairwise([start, *inner, stop])]
            self._parts[index : index + 1] = self._builder.split(self._parts[index], self.axis, sizes)
            self._bounds[index + 1 : index + 1] = inner


class PlanePieces(Pieces):
    """A graph output. Its rows are not contiguous, but those of one plane are, so a planner can put them in place."""

    def __init__(self, builder: TileBuilder, axis: int, output: Value) -> None:
        super().__init__(builder, axis)
        self._shape = fixed_shape(output)
        self._planes: list[list[Value]] = [[] for _ in range(math.prod(self._shape[:axis]))]

    def append(self, part: Value, rows: Rows) -> None:
        size, count = fixed_size(part), len(self._planes)
        strips = self._builder.split(self._builder.reshape(part, [size]), 0, [size // count] * count)
        for plane, strip in zip(self._planes, strips, strict=True):
            plane.append(strip)

    def join(self) -> Value:
        flat = self._builder.concat([strip for plane in self._planes for strip in plane], 0)
        return self._builder.reshape(flat, list(self._shape))
