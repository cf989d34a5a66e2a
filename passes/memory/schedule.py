"""`schedule`: ordering nodes for the lowest peak memory."""

from collections.abc import Iterator
from typing import Any

from optimizer.graph import Graph, Model
from optimizer.memory.allocator import DEFAULT_STEPS
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.memory.lifetimes import Orders
from optimizer.memory.ordering import propose_orders
from optimizer.memory.plan import uncounted_tensors
from optimizer.memory.policies import find_views
from optimizer.memory.regions import place_roots
from optimizer.memory.views import Views
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule
from optimizer.targets import Target
from optimizer.units import format_size


@graph_rule
def order_for_memory(graph: Graph, context: Context[Any]) -> Iterator[Patch]:
    """Any order in which each node follows its inputs computes the same. Take one with a smaller memory plan."""
    if graph.owner is not None:
        return  # subgraphs share the arena, so they are ordered along with the main graph
    if problem := dynamic_inputs(context.model):
        raise Refusal(problem)
    if better := find_better_orders(context.model, context.target):
        orders, before, after = better
        context.figures.setdefault("peak_bytes_before", before)
        context.figures["peak_bytes_after"] = after
        floor = "at least " if uncounted_tensors(find_views(context.model, context.target)) else ""
        note = f"peak memory from {floor}{format_size(before)} to {floor}{format_size(after)}"
        for each, nodes in orders.items():
            yield Patch(each, note).reorder(nodes)


def find_better_orders(model: Model, target: Target) -> tuple[Orders, int, int] | None:
    """New orders for some graphs, and the peak before and after. Neither the greedy nor the searched plan may grow."""
    views = find_views(model, target)
    proposals = {graph: propose_orders(graph, views) for graph in model.graph.graphs()}
    candidates: list[Orders] = []
    for choice in zip(*proposals.values(), strict=True):
        proposed = {graph: [graph.nodes[i] for i in order] for graph, order in zip(proposals, choice, strict=True)}
        changed = {graph: nodes for graph, nodes in proposed.items() if nodes != graph.nodes}
        if changed and changed not in candidates:
            candidates.append(changed)
    if not candidates:
        return None
    given = place_roots(views, steps=0)
    reordered = [(orders, find_views(model, target, orders)) for orders in candidates]
    placed = [(place_roots(each, steps=0), orders, each) for orders, each in reordered]
    for placement, orders, each in sorted(placed, key=lambda item: (item[0].lower_bound, item[0].peak_bytes)):
        if placement.lower_bound >= given.lower_bound or placement.peak_bytes > given.peak_bytes:
            continue
        if placement.peak_bytes <= given.lower_bound or _searched_peak(each) <= _searched_peak(views):
            return orders, given.peak_bytes, placement.peak_bytes
    return None


def _searched_peak(views: Views) -> int:
    return place_roots(views, DEFAULT_STEPS).peak_bytes


SCHEDULE = Pass(
    name="schedule",
    summary="Order the nodes for the lowest peak memory; never worse than the given order.",
    rules=[order_for_memory],
    helps="When parallel branches are interleaved, or tensors are computed long before they are read.",
    example=(
        "a = Conv(x); b = Conv(x); p = Pool(a); q = Pool(b)",
        "a = Conv(x); p = Pool(a); b = Conv(x); q = Pool(b)",
    ),
)
