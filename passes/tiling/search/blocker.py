"""Saying what keeps a model from fitting into less memory."""

from heapq import nlargest

from optimizer.graph import Node, Value
from optimizer.ops.traits import GLOBAL_POOLS, REDUCTIONS
from optimizer.units import format_size

from ..sections.timeline import Timeline
from .paths import LONG_SECTION

_POOLS = GLOBAL_POOLS | REDUCTIONS


def describe_blocker(timeline: Timeline, stuck_at: int, budget: int, reached: int, max_tiles: int) -> str:
    """`stuck_at` is as far as the search got with `budget`, the largest that it could not meet. It met `reached`."""
    end = len(timeline.nodes)
    first_over = next((p for p in range(stuck_at, end) if timeline.during[p] > budget), end - 1)
    relief = next((p for p in range(first_over + 1, end) if timeline.before[p] < timeline.before[stuck_at]), end)
    nodes = timeline.nodes[min(stuck_at, first_over) : relief]
    causes = [cause for node in nodes for cause in _causes(timeline, node, reached)]
    # The cause may lie further back, if the largest tensor that is alive here was made whole or had to wait.
    largest = max(timeline.alive_at(stuck_at), key=timeline.held, default=None)
    if largest is not None and largest.producer is not None:
        since = timeline.nodes[timeline.position[largest.producer] : stuck_at]
        pools = [node for node in since if node.op in _POOLS]
        causes += [cause for node in (largest.producer, *pools[-1:]) for cause in _causes(timeline, node, reached)]
    causes += (waiting := _waiting(timeline, stuck_at, relief, budget))
    size, sentence = max(causes, key=lambda cause: cause[0], default=(0, ""))
    if sentence and 4 * size >= budget:
        return sentence
    widest = max((value for node in nodes for value in (*node.reads(), *node.outputs)), key=timeline.held)
    tiles = (
        f"tiles of {_named(timeline, widest)} and the rows that they share take that much, in up to {max_tiles} tiles"
    )
    return ", while ".join([tiles, *(sentence for _, sentence in waiting)])


def _waiting(timeline: Timeline, start: int, stop: int, budget: int) -> list[tuple[int, str]]:
    """The large tensors that outlast these nodes, such as an attention mask that all layers read."""
    stop = min(stop, start + LONG_SECTION)
    older = set(timeline.alive_at(start))
    outlasting = (
        value for value in timeline.alive_at(stop) if value in older or timeline.last_use[value] > stop + LONG_SECTION
    )
    large = [value for value in nlargest(3, outlasting, key=timeline.held) if 16 * timeline.held(value) >= budget]
    readers = {value: timeline.nodes[timeline.last_use[value]] for value in large}
    waits = (f"{_named(timeline, value)} waits for {reader.op} '{reader.label}'" for value, reader in readers.items())
    return [(timeline.held(large[0]), " and ".join(waits))] if large else []


def _causes(timeline: Timeline, node: Node, reached: int) -> list[tuple[int, str]]:
    """The bytes that the node forces into memory whatever the tiles, and why."""
    position, subject, causes = timeline.position[node], f"{node.op} '{node.label}'", []
    operands = [*node.reads(), *node.outputs]
    if inner := [value for body in node.subgraphs for each in body.walk() for value in each.outputs]:
        largest = max(inner, key=timeline.size)
        causes.append((timeline.size(largest), f"{_named(timeline, largest)} is inside {subject}, which is not tiled"))
    if (reason := timeline.why_uncut(node)) and all(cut.direction != "rows" for cut in timeline.cuts(node)):
        largest = max(operands, key=timeline.held)
        verb = "makes" if largest.producer is node else "needs"
        if timeline.held(largest) <= reached:  # or else it was cut along another axis
            causes.append((timeline.held(largest), f"{subject} {verb} {_named(timeline, largest)} whole: {reason}"))
    if node.op in _POOLS and (waiting := timeline.alive_at(position + 1)):
        largest = max(waiting, key=timeline.held)
        sentence = f"{_named(timeline, largest)} has to be kept until {subject} has seen all of its input"
        causes.append((timeline.before[position + 1], sentence))
    if node.op in ("Attention", "MatMul") and timeline.held(node.input(1)):
        others = format_size(timeline.before[position] - timeline.held(node.input(1)))
        sentence = (
            f"every tile of {subject} reads all of {_named(timeline, node.input(1))}, beside {others} of other tensors"
        )
        causes.append((sum(timeline.held(value) for value in node.reads() if value is not node.input(0)), sentence))
    rows = max((cut for cut in timeline.cuts(node) if cut.axis is not None), key=lambda cut: cut.size, default=None)
    if rows and node.output in timeline.outputs and not timeline.is_written_in_place(node.output, rows.axis):
        sentence = f"the tiles of the output {_named(timeline, node.output)} have to wait until they are joined"
        causes.append((timeline.size(node.output), sentence))
    return causes


def _named(timeline: Timeline, value: Value) -> str:
    return f"'{value.name}' ({format_size(timeline.size(value))})"
