"""`tile-rows` and `tile-channels`: tiling the large tensors into a given number of tiles, without a budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from optimizer.graph import Graph, Node
from optimizer.memory.dynamic import dynamic_inputs
from optimizer.ops.cuts import Direction
from optimizer.rewrite import Context, Pass, Patch, Refusal, Size, graph_rule, option

from .emit.patch import Tiling, tile_graph
from .search.estimate import Estimate
from .search.paths import cuts_columns
from .search.recompute import with_recomputation
from .sections.section import Section, sections_ending_at
from .sections.timeline import Timeline, works_in_place


@dataclass(frozen=True)
class Options:
    tiles: int = option(4, "The number of tiles.", minimum=2)
    limit: Size | None = option(None, "Tensors up to this size are left whole. By default, half a tile of the largest.")
    gates: bool = option(True, "Make each tile wait for the one before, in runtimes that choose their own order.")


@graph_rule
def stream_rows(graph: Graph, context: Context[Options]) -> Iterator[Patch | Refusal]:
    """f(x) = concat(f(x[rows that a band needs]) for each band), where neighbouring bands share rows."""
    return _tile(graph, context, "rows", TILE_ROWS.name)


@graph_rule
def accumulate_channels(graph: Graph, context: Context[Options]) -> Iterator[Patch | Refusal]:
    """project(f(expand(x))) = sum(project[:, t](f(expand[t](x))) for each tile t), for f that keeps channels apart."""
    return _tile(graph, context, "channels", TILE_CHANNELS.name)


def _tile(graph: Graph, context: Context[Options], direction: Direction, mark: str) -> Iterator[Patch | Refusal]:
    if graph.owner is not None or any(node.mark == mark for node in graph.nodes):
        return
    if problem := dynamic_inputs(context.model):
        raise Refusal(problem)
    timeline, options = Timeline(graph, context.target), context.options
    largest = max((timeline.held(value) for node in graph.nodes for value in node.outputs), default=0)
    limit = largest // (2 * options.tiles) if options.limit is None else options.limit
    starts = [p for p, node in enumerate(graph.nodes) if any(timeline.held(value) > limit for value in node.outputs)]
    tilings: list[Tiling] = []
    stop = len(graph.nodes)
    while starts and stop > starts[0]:
        last = graph.nodes[stop - 1]
        reads_large = any(timeline.held(value) > limit for value in last.reads())
        if (reads_large or _is_activation_of_reader(timeline, last, limit)) and (
            section := _longest_section(timeline, stop, set(starts), direction, limit)
        ):
            tilings.append(_with_tiles(section, options.tiles))
            stop = section.start
            continue
        if reads_large:
            yield Refusal(timeline.why_uncut(last) or f"its input is not made by {direction}, or is needed whole", last)
        stop -= 1
    if tilings:
        yield tile_graph(graph, tilings[::-1], options.gates)


def _is_activation_of_reader(timeline: Timeline, node: Node, limit: int) -> bool:
    """Runtimes fuse such a node with the one before, so a section should not end between them."""
    producer = node.input().producer if works_in_place(node) and len(node.inputs) == 1 else None
    return producer is not None and any(timeline.held(value) > limit for value in producer.reads())


def _longest_section(
    timeline: Timeline, stop: int, starts: set[int], direction: Direction, limit: int
) -> Section | None:
    last = timeline.nodes[stop - 1]
    sections = (
        section
        for variant, cut in enumerate(timeline.cuts(last))
        if not cuts_columns(last, cut)
        for section in list(sections_ending_at(timeline, stop, variant, starts))[-1:]
        if {each.direction for each in section.cuts.values()} - {None} == {direction}
        and any(section.makes(v) and v not in section.exits and timeline.held(v) > limit for v in section.reads)
    )
    return min(sections, key=lambda section: section.start, default=None)


def _with_tiles(section: Section, tiles: int) -> Tiling:
    plain = Estimate(section)
    rows = max(cut.size for cut in section.cuts.values())
    pitch = Fraction(-(-round((1 + plain.lead) * rows) // tiles), rows)
    return Tiling(section, pitch, with_recomputation(plain, pitch).recomputed)


TILE_ROWS = Pass(
    name="tile-rows",
    summary="Stream large tensors through the network in bands of rows, time steps or queries.",
    rules=[stream_rows],
    options=Options,
    helps="When a few layers have large images or long sequences. --memory-budget chooses layers and bands for you.",
    example=(
        "y = Pool(Conv(x))",
        "y = Concat(Pool(Conv(x[:, :, :33])), Pool(Conv(x[:, :, 31:])))",
    ),
    lowering=True,
)

TILE_CHANNELS = Pass(
    name="tile-channels",
    summary="Compute wide tensors a few channels or attention heads at a time, and add up what is made from them.",
    rules=[accumulate_channels],
    options=Options,
    helps="When a block expands to many channels and projects back. It repeats no work and keeps no rows.",
    example=(
        "y = Conv(Relu(Conv(x, E)), P)",
        "y = Conv(Relu(Conv(x, E[:64])), P[:, :64]) + Conv(Relu(Conv(x, E[64:])), P[:, 64:])",
    ),
    lowering=True,
)
