"""The untiled graph as the search sees it: what is alive between and during its nodes."""

import math
from collections.abc import Sequence
from functools import cache

from optimizer.graph import Graph, Node, Value
from optimizer.graph.operands import fixed_shape
from optimizer.memory.layout import compact_size
from optimizer.memory.lifetimes import why_unplanned
from optimizer.memory.liveness import advance, last_uses
from optimizer.memory.policies.cpu import can_run_in_place
from optimizer.ops.cost import node_macs
from optimizer.ops.cuts import Cut
from optimizer.ops.traits import RESHAPES
from optimizer.targets import Target

from .cuts import cuts_of

_MAX_PLANES = 32


class Timeline:
    """A position stands for the moment before the node of that index."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.nodes = graph.nodes
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.last_use = last_uses([*(node.reads() for node in self.nodes), graph.outputs])
        self.outputs = set(graph.outputs)
        self._cuts = cache(cuts_of)
        self.macs = cache(lambda node: node_macs(node) or 0)
        self.size = cache(lambda value: _planned_size(value, target))
        self.before, self.during = self.loads(self.nodes, 0, self.last_use)
        self.peak = max(self.during, default=0)

    def cuts(self, node: Node) -> list[Cut]:
        return self._cuts(node)[0]

    def why_uncut(self, node: Node) -> str:
        return self._cuts(node)[1]

    def held(self, value: Value) -> int:
        """The bytes that a value takes in the arena."""
        outside = value.producer is None or value.const is not None or value in self.outputs
        return 0 if outside else self.size(value)

    def alive_at(self, position: int) -> list[Value]:
        made = (value for node in self.nodes[:position] for value in node.outputs)
        return [value for value in made if self.last_use.get(value, -1) >= position and self.held(value)]

    def is_written_in_place(self, value: Value, axis: int | None) -> bool:
        """Whether the value is a graph output whose tiles go straight to their place in it."""
        if axis is None or value not in self.outputs:
            return False
        return is_outermost(value, axis) or self.is_joined_by_planes(value, axis)

    def is_joined_by_planes(self, value: Value, axis: int) -> bool:
        """Rows of a large output with a few planes are copied to their place in each plane at once, and not kept."""
        planes = math.prod(fixed_shape(value)[:axis])
        is_large = 8 * self.size(value) >= self.peak
        return value in self.outputs and len(value.uses) == 1 and 1 < planes <= _MAX_PLANES and is_large

    def loads(self, nodes: Sequence[Node], alive: int, last_use: dict[Value, int]) -> tuple[list[int], list[int]]:
        """The bytes that are alive before each node and after the last, and those that are alive during each."""
        before, during = [alive], []
        for node in nodes:
            position = self.position[node]
            dying = [value for value in dict.fromkeys(node.reads()) if last_use[value] == position]
            wasted = (value for value in node.outputs if value not in last_use)
            totals = (sum(map(self.held, each)) for each in (node.outputs, wasted, dying, self._reusable(node, dying)))
            load, alive = advance(alive, *totals)
            during.append(load)
            before.append(alive)
        return before, during

    def _reusable(self, node: Node, dying: list[Value]) -> list[Value]:
        """The inputs whose memory the planner can give to the results."""
        if works_in_place(node):
            return [value for value in dying if self.size(value) == self.size(node.output)]
        if node.op in ("Concat", "Split") and node.output.static_shape is not None:
            return dying if is_outermost(node.output, node.attr("axis", 0)) else []
        return []


def _planned_size(value: Value, target: Target) -> int:
    return 0 if not value.name or why_unplanned(value) else compact_size(value, target.memory.element_bytes)


def works_in_place(node: Node) -> bool:
    return node.op in RESHAPES or can_run_in_place(node)


def is_outermost(value: Value, axis: int) -> bool:
    """Whether a range of this axis is contiguous, so that cutting and joining along it take no memory."""
    return math.prod(fixed_shape(value)[:axis]) == 1
