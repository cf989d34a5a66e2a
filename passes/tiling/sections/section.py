"""Sections: runs of nodes that can all be computed in tiles along one axis, each feeding the next."""

from collections.abc import Collection, Iterator
from functools import cached_property

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_shape
from optimizer.ops.cuts import Cut, Grid, Reach

from .timeline import Timeline

MAX_HOISTED = 48
"""A section is not continued past more nodes than this that cannot join it."""


class Section:
    """The nodes from `start` to before `stop`. Those that tiles need whole, or that have no cut, run first."""

    def __init__(
        self,
        timeline: Timeline,
        start: int,
        stop: int,
        variant: int,
        cuts: dict[Node, Cut],
        wanted: dict[Value, int | None],
    ) -> None:
        self.timeline = timeline
        self.start = start
        self.stop = stop
        self.variant = variant
        """Which of the last node's cuts it follows."""
        self.cuts = cuts
        """The tiled nodes, in order."""
        self.wanted = wanted
        """The axis along which all its readers here take a value; None if they need it whole."""
        self.hoisted = [node for node in timeline.nodes[start:stop] if node not in cuts]
        self.reads: dict[Value, list[tuple[Node, Reach]]] = {}
        """Who reads each value in parts."""
        for node, cut in cuts.items():
            for position, reach in cut.inputs.items():
                self.reads.setdefault(node.input(position), []).append((node, reach))
        self.exits = {
            value: cut
            for node, cut in cuts.items()
            for value in node.outputs
            if timeline.last_use.get(value, -1) >= stop
        }

    def overlaps(self, other: "Section") -> bool:
        return self.start < other.stop and other.start < self.stop

    def makes(self, value: Value) -> bool:
        return value.producer in self.cuts

    @cached_property
    def ends(self) -> dict[Node, None]:
        """The nodes that have to compute all their rows, whatever the rest of the section asks of them."""
        return {
            node: None
            for node in self.cuts
            if any(value in self.exits for value in node.outputs) or self.reads.keys().isdisjoint(node.outputs)
        }

    @cached_property
    def coarsest_rows(self) -> int:
        """The fewest rows, or blocks of channels, that any of the nodes has."""
        return min(cut.size // (cut.grid.step if cut.direction == "channels" else 1) for cut in self.cuts.values())

    @cached_property
    def grids(self) -> dict[Node, Grid]:
        """An upsampler's tiles end between input rows, and so do those of the pointwise nodes that follow it."""
        grids: dict[Node, Grid] = {}
        for node, cut in self.cuts.items():
            inherited = (
                grids[producer]
                for position, reach in cut.inputs.items()
                if (producer := node.input(position).producer) in grids and reach.is_pointwise
            )
            if (grid := max((cut.grid, *inherited))).step > 1:
                grids[node] = grid
        return grids

    @cached_property
    def eager(self) -> dict[Node, Node]:
        """Pointwise nodes that shrink a value, and its producer: rows that have to wait should wait after them."""
        eager = {}
        for node, cut in self.cuts.items():
            if cut.axis is not None and list(cut.inputs) == [0] and cut.inputs[0].is_pointwise:
                source = node.input()
                shrinks = (node.output.nbytes or 0) < (source.nbytes or 0)
                if shrinks and source.producer in self.cuts and len(self.reads[source]) > 1:
                    eager[node] = source.producer
        return eager


def sections_ending_at(timeline: Timeline, stop: int, variant: int, starts: Collection[int]) -> Iterator[Section]:
    """Grow a section backwards from one cut of the node before `stop`, and yield it at each of `starts`."""
    last = timeline.nodes[stop - 1]
    seed = timeline.cuts(last)[variant]
    wanted: dict[Value, int | None] = {}
    awaited: set[Value] = set()
    cuts: dict[Node, Cut] = {}
    hoisted_in_a_row = 0
    for position in range(stop - 1, min(starts) - 1, -1):
        node = timeline.nodes[position]
        cut = seed if node is last else _matching_cut(timeline, node, wanted, last, seed)
        awaited.difference_update(node.outputs)
        for value, axis in demands(node, cut):
            if wanted.setdefault(value, axis) != axis or axis is None:
                wanted[value] = None
                awaited.discard(value)
            elif value.producer is not None and value.const is None:
                awaited.add(value)
        if cut is not None:
            cuts[node] = cut
        hoisted_in_a_row = 0 if cut else hoisted_in_a_row + 1
        if position in starts and cut is not None:
            yield Section(timeline, position, stop, variant, dict(reversed(cuts.items())), dict(wanted))
        if not awaited or hoisted_in_a_row > MAX_HOISTED:
            return


def demands(node: Node, cut: Cut | None) -> list[tuple[Value, int | None]]:
    """What the node reads, each with the axis along which it takes it, or None if it needs it whole."""
    if cut is None:
        return [(value, None) for value in node.reads()]
    return [
        (value, cut.inputs[position].axis if position in cut.inputs else None)
        for position, value in enumerate(node.inputs)
        if value is not None
    ]


def _matching_cut(timeline: Timeline, node: Node, wanted: dict[Value, int | None], last: Node, seed: Cut) -> Cut | None:
    axes = {wanted[value] for value in node.outputs if value in wanted}
    if axes:
        return next((cut for cut in timeline.cuts(node) if cut.axis is not None and axes == {cut.axis}), None)
    # A side branch that ends here follows the axis on which it is read, or else the axis of the last node.
    for cut in timeline.cuts(node):
        if any(wanted.get(node.input(position)) == reach.axis for position, reach in cut.inputs.items()):
            return cut
    return next((cut for cut in timeline.cuts(node) if _course(node, cut) == _course(last, seed)), None)


def _course(node: Node, cut: Cut) -> tuple[int, int]:
    """The rank and axis of the first input that is cut."""
    position, reach = next(iter(cut.inputs.items()))
    return len(fixed_shape(node.input(position))), reach.axis
