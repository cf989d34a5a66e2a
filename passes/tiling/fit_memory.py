"""`fit-memory`: reordering and tiling until the planned arena fits a budget."""

from collections.abc import Iterator
from dataclasses import dataclass

from optimizer.graph import Graph
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.memory.ordering import find_better_orders
from optimizer.memory.planner import plan_memory
from optimizer.rewrite import Context, Pass, Patch, Refusal, graph_rule, option
from optimizer.rewrite.apply import apply
from optimizer.units import parse_size

from .emit.patch import tile_graph
from .search.fitting import Attempt, Fitter, copy_model, moved_to
from .search.waiting import shrink_waiting
from .sections.timeline import Timeline


@dataclass(frozen=True)
class Options:
    budget: str = option("min", "The largest arena, as a size, or min for the least that can be reached.")
    max_tiles: int = option(64, "The most tiles into which a tensor is cut.", minimum=2)
    max_copies: int = option(
        12_000, "The most tiles of all large tensors together. A deep graph gets fewer of each, down to 4.", minimum=1
    )
    gates: bool = option(True, "Make each tile wait for the one before, in runtimes that choose their own order.")


@graph_rule
def tile_to_budget(graph: Graph, context: Context[Options]) -> Iterator[Patch]:
    """f(x) = concat(f(x[rows that a tile needs]) for each tile), for the sections that are over the budget."""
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
    peak = _arena(context, budget)
    if peak > budget and (better := find_better_orders(context.model, context.target)):
        yield from (Patch(each, "reordered").reorder(nodes) for each, nodes in better[0].items())
        peak = _arena(context, budget)
    if peak > budget:
        yield from _tile(graph, context, budget, peak)


def _arena(context: Context[Options], budget: int) -> int:
    """The arena of the model as it is, or a bound on it that lies on the same side of the budget."""
    quick = plan_memory(context.model, context.target, steps=0)
    if quick.peak_bytes <= budget:
        return quick.peak_bytes
    return quick.lower_bound if quick.lower_bound > budget else plan_memory(context.model, context.target).peak_bytes


def _tile(graph: Graph, context: Context[Options], budget: int, peak: int) -> Iterator[Patch]:
    target, options = context.target, context.options
    max_tiles = _most_tiles(Timeline(graph, target), options)
    attempt = Fitter(context.model, target, peak, max_tiles, options.gates).best(budget)
    worth_recomputing = attempt.peak // 8
    if attempt.peak > budget and (better := _with_less_waiting(context, budget, attempt, worth_recomputing, max_tiles)):
        attempt = better
        yield from shrink_waiting(graph, target, worth_recomputing)
    if attempt.peak > budget:
        context.figures["blocker"] = attempt.blocker
    if attempt.tilings:
        context.figures["regions"] = len(attempt.tilings)
        yield tile_graph(graph, moved_to(Timeline(graph, target), attempt.tilings), options.gates)


def _most_tiles(timeline: Timeline, options: Options) -> int:
    """Bounds the size of the tiled graph, and with it the time of each attempt."""
    large = sum(16 * sum(map(timeline.held, node.outputs)) >= timeline.peak for node in timeline.nodes)
    return min(options.max_tiles, max(options.max_copies // max(large, 1), 4))


def _with_less_waiting(
    context: Context[Options], budget: int, rival: Attempt, smallest: int, max_tiles: int
) -> Attempt | None:
    copy, options = copy_model(context.model), context.options
    if not [apply(patch, FIT_MEMORY.name) for patch in shrink_waiting(copy.graph, context.target, smallest)]:
        return None
    peak = plan_memory(copy, context.target, steps=0).peak_bytes
    attempt = Fitter(copy, context.target, peak, max_tiles, options.gates).best(budget)
    return attempt if attempt.peak < rival.peak else None


FIT_MEMORY = Pass(
    name="fit-memory",
    summary="Reorder, then tile the sections that are over a memory budget. This is what --memory-budget runs.",
    rules=[tile_to_budget],
    options=Options,
    helps="When the activations do not fit the memory of the device.",
    example=(
        "y = Pool(Conv(Conv(x)))",
        "y = Concat(Pool(Conv(Conv(x[top]))), Pool(Conv(Concat(kept rows, Conv(x[bottom])))))",
    ),
    lowering=True,
)
