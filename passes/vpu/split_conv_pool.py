"""Splitting a Conv and its pool by channels, so that the Conv's large result never exists whole."""

from dataclasses import dataclass

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_tensor, known_shape
from optimizer.graph.order import sorted_nodes
from optimizer.rewrite import Context, Pass, Patch, Refusal, Size, option, require, rule
from optimizer.sizes import format_size
from passes.channels import conv_for_channels, copy_for_channels, is_channelwise

_POOLS = ("MaxPool", "AveragePool")
_MAX_FOLLOWERS = 32  # far more than any activation needs; keeps the search linear on long elementwise chains


@dataclass(frozen=True)
class Options:
    limit: Size = option(Size(589_824), "The largest Conv result that is left whole, in bytes per sample.", minimum=1)
    tiles: tuple[int, ...] = option((128, 64, 32), "The tile sizes to try, in channels, in this order.", minimum=1)


@rule("Conv")
def split_conv_and_pool(conv: Node, context: Context[Options]) -> Patch | None:
    """pool(f(conv(x, W))) = concat(pool(f(conv(x, W[tile]))) for each tile), for f that keeps channels apart."""
    followers = _nodes_up_to_pool(conv)
    if followers is None or conv.mark == SPLIT_CONV_POOL.name:
        return None
    pool = followers[-1]
    require(not any(value.uses for value in pool.outputs[1:]), "the pool's Indices are used")
    channels = constant_tensor(conv.input(1)).shape[0]
    tile = _choose_tile(conv, channels, context.options)
    count = channels // tile
    patch = Patch(pool, f"{count} tiles of {tile} channels from '{conv.label}'")
    results = []
    for index, start in enumerate(range(0, channels, tile)):
        suffix = f"@tile={index + 1}/{count}"
        parts = {conv.output: conv_for_channels(patch, conv, start, start + tile, conv.label + suffix)}
        for node in followers:
            parts[node.output] = copy_for_channels(patch, node, parts, start, start + tile, node.label + suffix).output
        results.append(parts[pool.output])
    return patch.replace(pool.output, patch.op("Concat", *results, axis=1))


def _nodes_up_to_pool(conv: Node) -> list[Node] | None:
    """The channelwise nodes that follow the Conv, in order, and last the one pool that they lead to."""
    rank = conv.output.rank or conv.input(1).rank or 0
    reached: dict[Node, None] = {}
    escapes: list[Value] = []
    pending = [conv.output]
    while pending:
        value = pending.pop()
        for reader in value.readers:
            is_local = reader.graph is conv.graph
            if not is_local or not (reader.op in _POOLS or is_channelwise(reader, rank)):
                escapes.append(value)
            elif reader not in reached:
                reached[reader] = None
                pending += [] if reader.op in _POOLS else [reader.output]
        if len(reached) > _MAX_FOLLOWERS:
            return None
    pools = [node for node in reached if node.op in _POOLS]
    if not pools:
        return None
    if escapes:
        raise Refusal(
            f"'{escapes[0].name}' is also " + ("a graph output" if escapes[0].is_output else "read elsewhere")
        )
    require(len(pools) == 1, "its result goes to more than one pool")
    return [*(node for node in sorted_nodes(reached) if node is not pools[0]), pools[0]]


def _choose_tile(conv: Node, channels: int, options: Options) -> int:
    *rows, width = known_shape(conv.output)[2:]
    channel_bytes = (width * 2 + 15) // 16 * 16  # fp16, each row aligned to 16 bytes
    for size in rows:
        channel_bytes *= size
    if not isinstance(channel_bytes, int):
        raise Refusal("the height and width of its result are dynamic; pass --input-shape")
    whole, limit = format_size(channels * channel_bytes), format_size(options.limit)
    require(channels * channel_bytes > options.limit, f"its result of {whole} already fits the limit of {limit}")
    per_group = channels // conv.attr("group")
    usable = [
        t for t in options.tiles if t < channels and channels % t == 0 and max(t, per_group) % min(t, per_group) == 0
    ]
    advice = "pass other sizes, as in -p split-conv-pool:tiles=16,8"
    require(usable, f"no tile size divides its {channels} channels along group boundaries; {advice}")
    for tile in usable:
        if tile * channel_bytes <= options.limit:
            return tile
    needed = min(usable) * channel_bytes
    raise Refusal(
        f"even a tile of {min(usable)} channels ({format_size(needed)}) does not fit the limit of {limit}; "
        f"pass split-conv-pool:limit={needed} or smaller tiles=..."
    )


SPLIT_CONV_POOL = Pass(
    name="split-conv-pool",
    summary="Split a Conv and the pool after it into branches of a few channels each.",
    rules=[split_conv_and_pool],
    options=Options,
    origin="OpenVINO VPU, splitHwConvAndPool",
    helps="When a Conv's result is too large for fast memory but the pooled result is not.",
    differences=(
        "Looks through ops that keep channels apart, which upstream has fused into the Conv by then. "
        "Tiles a grouped Conv on group boundaries, and never makes a single tile."
    ),
    example=(
        "y = MaxPool(Relu(Conv(x, W)))",
        "y = Concat(MaxPool(Relu(Conv(x, W[:64]))), MaxPool(Relu(Conv(x, W[64:]))))",
    ),
    lowering=True,
)
