"""Saying what keeps a model from fitting into less memory."""

from itertools import dropwhile, takewhile

from optimizer.graph import Node, Value
from optimizer.sizes import format_size
from passes.tiling.waiting import waits_for_pool
from passes.tiling.timeline import Timeline


def describe_blocker(timeline: Timeline, stuck_at: int, least: int, max_tiles: int) -> str:
    """`stuck_at` is as far as the search got with a budget just under `least`."""

    def is_over(position: int) -> bool:
        return timeline.during[position] >= least

    def named(value: Value) -> str:
        return f"'{value.name}' ({format_size(timeline.size(value))})"

    ahead = range(stuck_at, len(timeline.nodes))
    nodes = [timeline.nodes[p] for p in takewhile(is_over, dropwhile(lambda p: not is_over(p), ahead))]
    nodes = nodes or [timeline.nodes[timeline.during.index(timeline.peak)]]

    def largest(node: Node) -> Value:
        return max((*node.reads(), *node.outputs), key=timeline.held)

    uncut = [node for node in nodes if not timeline.cuts(node) or timeline.why_uncut(node)]
    pooled = [node for node in nodes if waits_for_pool(timeline, node)]
    node = max((*uncut, *pooled), key=lambda node: timeline.held(largest(node)), default=None)
    if node is not None and timeline.held(largest(node)) * 4 >= least:
        if node in pooled:
            return f"{named(node.input())} has to be kept until {node.op} '{node.label}' has seen all of it"
        reason = timeline.why_uncut(node) or "it has no axis to cut"
        return f"{node.op} '{node.label}' needs {named(largest(node))} whole: {reason}"
    waiting = max(
        (value for node in nodes for value in node.outputs if value in timeline.outputs),
        key=timeline.size,
        default=None,
    )
    if waiting is not None and timeline.size(waiting) * 2 >= least >= timeline.size(waiting):
        return f"the tiles of the output {named(waiting)} have to wait until they can be joined"
    widest = max(map(largest, nodes), key=timeline.held)
    return f"tiles of {named(widest)} and the rows that they share take that much, with up to {max_tiles} tiles"
