"""The view analysis that all policies share: which tensor lies inside which, at what offset and with what strides."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from optimizer.graph import Model, Node, Value
from optimizer.graph.order import in_dependency_order
from optimizer.memory.edges import VIEWABLE, Edge, edges_of, is_marked_copy
from optimizer.memory.layout import (
    Ints,
    compact_size,
    element_size,
    is_contiguous,
    offset_of,
    round_up,
    row_major_strides,
    shape_of,
)
from optimizer.memory.lifetimes import Lifetimes, Orders
from optimizer.targets import Target

MAX_DEPTH = 100
"""Views are not taken of a tensor that is nested more deeply, which keeps the analysis linear."""


class Link(NamedTuple):
    parent: Value
    starts: Ints | None
    """Where the child begins in the parent, whose strides it has. None if both are the same contiguous bytes."""


class Location(NamedTuple):
    root: Value
    offset: int
    strides: Ints


class Demand(NamedTuple):
    """What a tensor and the views inside it need of its strides. An axis that is not mentioned may have any."""

    exact: frozenset[tuple[int, int]] = frozenset()
    """Pairs of axis and stride, which keep some tensor compact."""
    aligned: bool = False
    """Whether every row must start at a multiple of the target's row alignment."""


class Views:
    """A forest of tensors. Only its roots are given memory."""

    def __init__(self, model: Model, target: Target, orders: Orders | None = None) -> None:
        self.target = target
        self.memory = target.memory
        self.lifetimes = Lifetimes(model.graph, orders)
        self.edges = {node: edges for node in self.lifetimes.steps if node.op in VIEWABLE and (edges := edges_of(node))}
        self.external = dict.fromkeys(model.graph.outputs, "output") | dict.fromkeys(model.graph.inputs, "input")
        """The tensors whose memory the caller provides. They are compact, and never inside another."""
        self.new_state = {output for output, _ in target.state}
        self.links: dict[Value, Link] = {}
        self.copies: dict[Edge, str] = {}
        """The edges that remain copies, and why. All others cost nothing."""
        self.optional: set[Edge] = set()
        """Those copies that are kept only so that a hardware op can write to fast memory."""
        self.overwrites: dict[Value, Value] = {}
        """For each result that is computed in place, the input that it replaces."""
        self.aligned: set[Value] = set()
        """The tensors whose rows are padded to the row alignment if they stay roots."""
        self.fast: dict[Value, None] = {}
        """The tensors that belong in fast memory, those with the best claim first."""
        self._demands: dict[Value, Demand] = {}

    def all_edges(self) -> Iterator[Edge]:
        return chain.from_iterable(self.edges.values())

    def element(self, value: Value) -> int:
        return element_size(value.dtype, self.memory.element_bytes)

    def root_strides(self, value: Value) -> Ints:
        alignment = self.memory.row_alignment if value in self.aligned else 1
        return row_major_strides(shape_of(value), self.element(value), alignment)

    def root_size(self, value: Value) -> int:
        """The bytes that the tensor takes as a buffer of its own."""
        size = compact_size(value, self.memory.element_bytes)
        if size and value in self.aligned and len(shape_of(value)) > 1:
            size = shape_of(value)[0] * self.root_strides(value)[0]
        return round_up(size, self.memory.alignment)

    def obstacle(self, edge: Edge) -> str | None:
        """Why the edge is a copy under every policy."""
        if edge.obstacle is None and edge.result.name in self.new_state and edge.result in self.external:
            return f"'{edge.result.name}' is state, whose old value must not be overwritten early"
        return edge.obstacle

    def why_not_child(self, value: Value) -> str | None:
        if value in self.external:
            return f"'{value.name}' is a graph {self.external[value]}"
        if value in self.links:
            return f"'{value.name}' already lies in '{self.links[value].parent.name}'"
        return None

    def demand_aligned_rows(self, value: Value) -> None:
        if value not in self.external:
            self.aligned.add(value)
            self._demands[value] = self._demands.get(value, Demand())._replace(aligned=True)

    def demand_compact(self, value: Value) -> None:
        self._demands[value] = self._demands.get(value, Demand())._replace(exact=self._compact(value))

    def why_not_linked(self, child: Value, parent: Value, starts: Ints | None, compact: bool = False) -> str | None:
        """Why `child` cannot lie in `parent`. With `compact` it has to be contiguous there."""
        if reason := self.why_not_child(child):
            return reason
        place = self.locate(parent)
        if place is None:
            return f"'{parent.name}' lies more than {MAX_DEPTH} views deep"
        if starts is None and not is_contiguous(shape_of(parent), place.strides, self.element(parent)):
            return f"'{parent.name}' is not contiguous"
        _, offset, strides = self._descend(place, child, starts)
        demand = self._demands.get(child, Demand())
        exact = demand.exact | self._compact(child) if compact else demand.exact
        if any(strides[axis] != stride for axis, stride in exact):
            return f"'{child.name}' has to be contiguous, and would not be in '{parent.name}'"
        row_starts = (offset, *(stride for stride, n in zip(strides[:-1], shape_of(child), strict=False) if n > 1))
        if demand.aligned and any(start % self.memory.row_alignment for start in row_starts):
            return f"'{child.name}' needs rows aligned to {self.memory.row_alignment} bytes, unlike '{parent.name}'"
        return None

    def link(self, child: Value, parent: Value, starts: Ints | None, compact: bool = False) -> None:
        """Put `child` into `parent`, which takes on its demands, as do the tensors around that."""
        self.links[child] = Link(parent, starts)
        exact, aligned = self._demands.get(child, Demand())
        if compact:
            exact |= self._compact(child)
        while (link := self.links.get(child)) is not None:
            child = link.parent
            known = self._demands.get(child, Demand())
            exact = known.exact | (self._compact(child) if link.starts is None else exact)
            self._demands[child] = Demand(exact, aligned := aligned or known.aligned)

    def share(self, edge: Edge, compact: bool = False) -> None:
        """Make the edge's part a view of its whole if it can be, and else record the copy."""
        request = edge.part, edge.whole, edge.starts, compact
        if reason := self.obstacle(edge) or self.why_not_linked(*request):
            self.copies[edge] = reason
        else:
            self.link(*request)

    def share_reshape(self, edge: Edge) -> None:
        """Put the source under the result if it is free to go there, else the result under the source."""
        if not self.obstacle(edge) and not self.why_not_linked(edge.source, edge.result, None):
            self.link(edge.source, edge.result, None)
        else:
            self.share(edge)

    def locate(self, value: Value) -> Location | None:
        """Where the tensor lies so far, or None if it is nested too deeply."""
        path: list[Value] = []
        while value in self.links:
            if len(path) == MAX_DEPTH:
                return None
            path.append(value)
            value = self.links[value].parent
        place = Location(value, 0, self.root_strides(value))
        for child in reversed(path):
            place = self._descend(place, child, self.links[child].starts)
        return place

    def top_down(self) -> list[Value]:
        """The views, each after its parent."""
        ordered = in_dependency_order(self.links, lambda view: [self.links[view].parent] if view in self.links else [])
        return [value for value in ordered if value in self.links]

    def locate_all(self) -> dict[Value, Location]:
        places = {
            value: Location(value, 0, self.root_strides(value))
            for value in self.lifetimes.first
            if value not in self.links
        }
        for child in self.top_down():
            parent, starts = self.links[child]
            places[child] = self._descend(places[parent], child, starts)
        return places

    def copy_size(self, edge: Edge) -> int:
        """The bytes that the edge moves if it is a copy."""
        return compact_size(edge.part, self.memory.element_bytes)

    def remaining_copies(self) -> list[tuple[Node, int, str]]:
        """Node, bytes and reason, in execution order. A node's edges with the same reason count as one."""
        sizes: Counter[tuple[Node, str]] = Counter()
        for edge in self.all_edges():
            if edge in self.copies:
                sizes[edge.node, self.copies[edge]] += self.copy_size(edge)
        return [(node, size, reason) for (node, reason), size in sizes.items()]

    def figures(self) -> dict[str, int]:
        copied = sum(map(self.copy_size, self.copies))
        without_views = sum(self.copy_size(edge) for edge in self.all_edges() if not is_marked_copy(edge.node))
        return {"bytes_copied": copied, "bytes_saved": max(without_views - copied, 0)}

    def _descend(self, parent: Location, child: Value, starts: Ints | None) -> Location:
        if starts is None:
            return Location(parent.root, parent.offset, row_major_strides(shape_of(child), self.element(child)))
        return Location(parent.root, parent.offset + offset_of(starts, parent.strides), parent.strides)

    def _compact(self, value: Value) -> frozenset[tuple[int, int]]:
        shape = shape_of(value)
        strides = row_major_strides(shape, self.element(value))
        return frozenset((axis, stride) for axis, stride in enumerate(strides) if shape[axis] > 1)
