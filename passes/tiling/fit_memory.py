"""`fit-memory`: reordering and tiling until the planned arena fits a budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optimizer.errors import Refusal
from optimizer.graph import Graph
from optimizer.graph.to_proto import model_to_skeleton
from optimizer.io.load import build_model
from optimizer.memory.plan import dynamic_inputs, peak_activation_bytes, plan_memory
from optimizer.rewrite import Context, Pass, Patch, graph_rule, option
from optimizer.rewrite.apply import apply
from optimizer.sizes import format_size, parse_size
from passes.memory.schedule import find_better_orders
from passes.tiling.blocker import describe_blocker
from passes.tiling.emit import Tiling, tile_graph
from passes.tiling.region import regions_ending_at
from passes.tiling.search import Search
from passes.tiling.timeline import Timeline

_ATTEMPTS = 6
_SLACKS = (1.0, 1.05, 1.2)


@dataclass(frozen=True)
class Options:
    budget: str = option("min", "The largest arena, as a size, or min for the least that can be reached.")
    max_tiles: int = option(64, "The most tiles into which a tensor is cut.", minimum=2)
    gates: bool = option(True, "Make each tile wait for the one before, in runtimes that choose their own order.")


class _Trial(NamedTuple):
    peak: int
    tilings: Sequence[Tiling]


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
    peak = _planned_peak(context, budget)
    if peak > budget and (better := find_better_orders(context.model, context.target)):
        yield from (Patch(each, "reordered").reorder(nodes) for each, nodes in better[0].items())
        peak = _planned_peak(context, budget)
    if peak <= budget:
        return
    search = Search(Timeline(graph, context.target), context.options.max_tiles)
    trial = _fit(search, context, budget)
    if trial is None:
        least = search.least_budget()
        blocker = describe_blocker(search.timeline, search.stuck_at, least, context.options.max_tiles)
        trial = _smallest(search, context, least, peak)
        if trial.peak > budget:
            figures["blocker"] = blocker
    if trial.tilings:
        figures["regions"] = len(trial.tilings)
        yield tile_graph(graph, trial.tilings, context.options.gates)


def _planned_peak(context: Context[Options], budget: int) -> int:
    """The full planner never does worse than the quick one, so it is needed only if that is over the budget."""
    quick = peak_activation_bytes(context.model, context.target)
    return quick if quick is not None and quick <= budget else plan_memory(context.model, context.target).peak_bytes


def _fit(search: Search, context: Context[Options], budget: int) -> _Trial | None:
    """Aim lower for as long as the planner finds the estimate too hopeful."""
    aim, tried = budget, set()
    while len(tried) < _ATTEMPTS and aim and (tilings := search.fastest(aim)) is not None:
        if tilings in tried:
            aim = aim * 19 // 20
            continue
        tried.add(tilings)
        trial = _try(tilings, context, budget)
        if trial.peak <= budget:
            return trial
        aim = min(aim * budget // trial.peak, aim * 49 // 50)
    return None


def _smallest(search: Search, context: Context[Options], least: int, untiled: int) -> _Trial:
    best = _Trial(untiled, ())
    for slack in _SLACKS:
        if least * slack < best.peak and (tilings := search.fastest(int(least * slack))):
            best = min(best, _try(tilings, context, 0), key=lambda trial: trial.peak)
    return best


def _try(tilings: Sequence[Tiling], context: Context[Options], budget: int) -> _Trial:
    """Carry out the tilings on a copy of the model, and ask the planner."""
    copy = build_model(model_to_skeleton(context.model))
    timeline = Timeline(copy.graph, context.target)
    apply(tile_graph(copy.graph, [_moved(tiling, timeline) for tiling in tilings], context.options.gates), "trial")
    return _Trial(_planned_peak(Context(copy, context.target, context.options, context.runtime), budget), tilings)


def _moved(tiling: Tiling, timeline: Timeline) -> Tiling:
    old = tiling.region
    (region,) = regions_ending_at(timeline, old.stop, old.variant, [old.start])
    return Tiling(region, tiling.pitch, frozenset(timeline.nodes[old.timeline.position[n]] for n in tiling.recomputed))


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
