"""Shrinking the tensors that wait whole for a late reader, which no tiling makes smaller."""

from collections.abc import Iterator

from optimizer.graph import Graph, Node, Value
from optimizer.ops.traits import GLOBAL_POOLS, REDUCTIONS
from optimizer.rewrite import ANY_FEATURE, QUANTIZED_UNITS, Patch
from optimizer.targets import Target

from ..sections.timeline import Timeline

_EXTRA_MACS = 0.025
_MAX_NODES = 8


def shrink_waiting(graph: Graph, target: Target, smallest: int) -> Iterator[Patch]:
    """Each patch is to be applied before the next is asked for. Tensors up to `smallest` bytes are not recomputed."""
    if (order := _narrowing_first(Timeline(graph, target))) != graph.nodes:
        yield Patch(graph, "moved the nodes that narrow a waiting tensor forward").reorder(order)
    if patch := _recompute_for_pools(Timeline(graph, target), smallest):
        yield patch


def _narrowing_first(timeline: Timeline) -> list[Node]:
    """The last reader of a tensor runs right after the other readers, if its result is no larger."""
    turns = dict(timeline.position)
    for node, position in timeline.position.items():
        sources = [value for value in node.reads() if value.const is None]
        if len(sources) != 1 or timeline.last_use[source := sources[0]] != position:
            continue
        if 0 < sum(map(timeline.size, node.outputs)) <= timeline.held(source):
            earlier = (each for each in (source.producer, *source.readers) if each is not node and each is not None)
            turns[node] = max(turns.get(each, position) for each in earlier)
    return sorted(turns, key=turns.__getitem__)


def _recompute_for_pools(timeline: Timeline, smallest: int) -> Patch | None:
    """Give each pool its own copy of the cheap nodes that widen a narrow tensor to more than `smallest` bytes."""
    reducing = (node for node in timeline.nodes if node.op in GLOBAL_POOLS or node.op in REDUCTIONS)
    # A tensor waits if it is read again afterwards, as in a squeeze-and-excitation block.
    awaited = (node for node in reducing if timeline.last_use[node.input()] > timeline.position[node])
    pools = [node for node in awaited if timeline.held(node.input()) > smallest]
    allowance = _EXTRA_MACS * sum(map(timeline.macs, timeline.nodes))
    chains: dict[Node, list[Node]] = {}
    for pool in sorted(pools, key=lambda pool: -timeline.held(pool.input())):
        chain = _widening_chain(timeline, pool.input())
        since = timeline.nodes[timeline.position[chain[-1]] : timeline.position[pool]] if chain else []
        is_first_reader = not any(pool.input() in node.reads() for node in since)  # captures count too
        if chain and is_first_reader and (macs := sum(map(timeline.macs, chain))) <= allowance:
            chains[pool] = chain
            allowance -= macs
    if not chains:
        return None
    patch = Patch(timeline.nodes[0].graph, f"recomputed the inputs of {len(chains)} global pools")
    patch.allow(ANY_FEATURE, QUANTIZED_UNITS)
    postponed = {pool.input(): chain for pool, chain in chains.items()}
    moved = {node for chain in chains.values() for node in chain}
    order: list[Node] = []
    for node in timeline.nodes:
        made_before = len(patch.nodes)
        if node in chains:
            patch.replace(node.output, _copy_chain(patch, [*chains[node], node]))
        elif node not in moved:
            for value in node.reads():
                if value in postponed:
                    patch.replace(value, _copy_chain(patch, postponed.pop(value)))
        order += [*patch.nodes[made_before:], node]
    return patch.reorder(order)


def _widening_chain(timeline: Timeline, result: Value) -> list[Node]:
    """The nodes that make `result` from one tensor of at most half its size, and that serve nothing else."""
    chain: list[Node] = []
    pending = {result}
    while len(chain) < _MAX_NODES and all(value.producer for value in pending):
        node = max((value.producer for value in pending if value.producer), key=timeline.position.__getitem__)
        is_private = not chain or all(reader in chain for reader in node.output.readers)
        if not timeline.cuts(node) or len(node.outputs) > 1 or not is_private:
            break
        chain.insert(0, node)
        pending = (pending - {node.output}) | {value for value in node.reads() if value.const is None}
        if 2 * sum(map(timeline.held, pending)) <= timeline.size(result):
            return chain
    return []


def _copy_chain(patch: Patch, chain: list[Node]) -> Value:
    copies = dict(patch.replacements)
    for node in chain:
        copies[node.output] = patch.copy(node, [value and copies.get(value, value) for value in node.inputs]).output
    return copies[chain[-1].output]
