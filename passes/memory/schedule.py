"""`schedule`: ordering nodes for the lowest peak memory."""

from collections.abc import Iterator
from typing import Any

from optimizer.graph import Graph
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.memory.ordering import find_better_orders
from optimizer.memory.plan import uncounted_tensors
from optimizer.memory.policies import find_views
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule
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
