"""`fit-memory`: reordering and tiling until the planned arena fits a budget."""

from collections.abc import Iterator
from dataclasses import dataclass

from optimizer.errors import Refusal
from optimizer.graph import Graph
from optimizer.memory.plan import dynamic_inputs
from optimizer.rewrite import Context, Pass, Patch, graph_rule, option
from optimizer.sizes import parse_size
from passes.memory.schedule import find_better_orders
from passes.tiling.blocker import describe_blocker
from passes.tiling.emit import tile_graph
from passes.tiling.fitting import Fitter, planned_peak


@dataclass(frozen=True)
class Options:
    budget: str = option("min", "The largest arena, as a size, or min for the least that can be reached.")
    max_tiles: int = option(64, "The most tiles into which a tensor is cut.", minimum=2)
    gates: bool = option(True, "Make each tile wait for the one before, in runtimes that choose their own order.")


@graph_rule
def tile_to_budget(graph: Graph, context: Context[Options]) -> Iterator[Patch]:
    """f(x) = concat(f(x[rows that a tile needs]) for each tile), for the regions that are over the budget."""
    text, figures = context.options.budget, context.figures
    budget = 0 if text.strip().lower() == "min" else parse_size(text)
    if graph.owner is not None or "regions" in figures:
        return
    if problem := dynamic_inputs(context.model):
        raise Refusal(problem)
    figures["regions"] = 0
    if any(node.mark == FIT_MEMORY.name for node in graph.nodes):
        figures["blocker"] = "the model is already tiled for a budget, so start from the original"
        return
    peak = planned_peak(context.model, context.target, budget)
    if peak > budget and (better := find_better_orders(context.model, context.target)):
        yield from (Patch(each, "reordered").reorder(nodes) for each, nodes in better[0].items())
        peak = planned_peak(context.model, context.target, budget)
    if peak <= budget:
        return
    fitter = Fitter(context.model, context.target, peak, context.options.max_tiles, context.options.gates)
    trial = fitter.fit(budget)
    if trial is None:
        least = fitter.search.least_budget()
        blocker = describe_blocker(fitter.search.timeline, fitter.search.stuck_at, least, context.options.max_tiles)
        trial = fitter.smallest(least)
        if trial.peak > budget:
            figures["blocker"] = blocker
    if trial.tilings:
        figures["regions"] = len(trial.tilings)
        yield tile_graph(graph, trial.tilings, context.options.gates)


FIT_MEMORY = Pass(
    name="fit-memory",
    summary="Reorder, then tile the regions that are over a memory budget. This is what --memory-budget runs.",
    rules=[tile_to_budget],
    options=Options,
    helps="When the activations do not fit the memory of the device.",
    example=(
        "y = Pool(Conv(Conv(x)))",
        "y = Concat(Pool(Conv(Conv(x[top]))), Pool(Conv(Concat(kept rows, Conv(x[bottom])))))",
    ),
    lowering=True,
)
