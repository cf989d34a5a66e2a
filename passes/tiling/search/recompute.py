"""Choosing where to compute the overlap of two tiles twice instead of keeping it.

Keeping the overlap of a wide tensor costs several copies of all its rows. If the tensor is made from a narrow one, or
from the section's source, it is cheaper to keep the overlap there.
"""

from fractions import Fraction

from optimizer.graph import Node, Value

from ..sections.section import Section
from .estimate import SHUFFLE_TIME_PER_BYTE, TRAFFIC_TIME_PER_BYTE, Estimate

EXTRA_MACS = 0.045
"""The share of multiply-accumulates that may be added for the sake of speed."""
_MAX_NODES = 24


def with_recomputation(plain: Estimate, pitch: Fraction, share: float = EXTRA_MACS) -> Estimate:
    """`share` bounds what is added to the section's multiply-accumulates."""
    section, timeline = plain.section, plain.section.timeline
    repeats = plain.steps(pitch) - 1
    allowance = share * sum(map(timeline.macs, section.cuts))
    offers = [offer for value in plain.kept_rows if (offer := _best_offer(plain, value, repeats))]
    chosen: list[list[Node]] = []
    spent = plain.extra_macs(pitch)
    for _, macs, nodes in sorted(offers, key=lambda offer: offer[1] / offer[0]):
        if spent + macs <= allowance:
            spent += macs
            chosen.append(nodes)
    while chosen:  # overlaps add up along a chain, which the offers did not know
        estimate = Estimate(section, frozenset(node for nodes in chosen for node in nodes))
        if estimate.extra_macs(pitch) <= allowance:
            return estimate
        del chosen[len(chosen) * 3 // 4 :]
    return plain


def _best_offer(plain: Estimate, value: Value, repeats: int) -> tuple[float, float, list[Node]] | None:
    """The time saved, the multiply-accumulates added, and the nodes to recompute so that `value` keeps nothing."""
    section, timeline = plain.section, plain.section.timeline
    assert value.producer is not None
    share = repeats * plain.kept_rows[value] / section.cuts[value.producer].size
    best = None
    nodes: list[Node] = []
    pending = {value}
    while len(section.reads[value]) == 1 and len(nodes) < _MAX_NODES:
        node = _next_to_recompute(section, pending, nodes)
        if node is None or (nodes and node.output in plain.kept_rows):
            break
        nodes.append(node)
        pending = (pending - {node.output}) | {node.input(position) for position in section.cuts[node].inputs}
        newly_kept = (each for each in pending if section.makes(each) and each not in plain.kept_rows)
        macs = share * sum(map(timeline.macs, nodes))
        traffic = share * sum(timeline.size(each.output) for each in nodes)
        shuffled = timeline.size(value) - sum(map(timeline.size, newly_kept))
        saving = shuffled * SHUFFLE_TIME_PER_BYTE - macs - traffic * TRAFFIC_TIME_PER_BYTE
        if saving > (best[0] if best else 0):
            best = saving, macs, list(nodes)
    return best


def _next_to_recompute(section: Section, pending: set[Value], nodes: list[Node]) -> Node | None:
    """The last producer of a pending value, provided that only recomputed nodes read it."""
    producers = (value.producer for value in pending if value.producer in section.cuts)
    node = max(producers, key=section.timeline.position.__getitem__, default=None)
    if node is None or node in section.ends or len(node.outputs) > 1 or section.cuts[node].carries:
        return None
    return node if not nodes or all(reader in nodes for reader, _ in section.reads[node.output]) else None
