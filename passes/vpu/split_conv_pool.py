"""Splitting a Conv and its pool by channels, so that the Conv's large result never exists whole."""

import math
from dataclasses import dataclass
from functools import cache, partial

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_dims, known_shape
from optimizer.graph.windows import Window, windows_of
from optimizer.memory.layout import round_up
from optimizer.rewrite import Context, Pass, Patch, Refusal, Size, option, require, rule
from optimizer.targets.hardware import hardware_obstacles
from optimizer.units import format_size

from .channels import conv_for_channels, copy_for_channels, nodes_up_to_pool, parameter_shape

TILE_MARK = "tile of a Conv"


@dataclass(frozen=True)
class Options:
    limit: Size = option(Size(589_824), "The largest Conv result that is left whole, in bytes per sample.", minimum=1)
    tiles: tuple[int, ...] = option((128, 64, 32), "The tile sizes to try, in channels, in this order.", minimum=1)
    keep_fused: bool = option(False, "Leave whole a 3x3 Conv and 2x2/2 MaxPool that a Myriad X runs as one op.")


@rule("Conv")
def split_conv_and_pool(conv: Node, context: Context[Options]) -> Patch | None:
    """pool(f(conv(x, W))) = concat(pool(f(conv(x, W[tile]))) for each tile), for f that keeps channels apart."""
    followers = nodes_up_to_pool(conv.output, conv.output.rank or conv.input(1).rank or 0, ("MaxPool", "AveragePool"))
    if followers is None:
        return None
    pool, channels = followers[-1], parameter_shape(conv.input(1))[0]
    channel_bytes = _channel_bytes(conv.output)
    if channels * channel_bytes <= context.options.limit:
        whole, limit = format_size(channels * channel_bytes), format_size(context.options.limit)
        require(conv.mark == TILE_MARK, f"its result of {whole} already fits the limit of {limit}")
        return None
    _require_hardware(conv, pool, context)
    tile = _choose_tile(conv, channels, channel_bytes, context.options)
    patch = Patch(pool, f"{channels // tile} tiles of {tile} channels from '{conv.label}'")
    input_of = cache(partial(_input_of_groups, patch, conv))
    per_group, results = channels // conv.attr("group"), []
    for start in range(0, channels, tile):
        suffix, taken = f"@tile={start // tile + 1}/{channels // tile}", range(start, start + tile)
        groups = range(start // per_group, -(-taken.stop // per_group))
        part = conv_for_channels(patch, conv, input_of(groups), taken, len(groups), suffix)
        patch.mark(part, TILE_MARK)
        results.append(copy_for_channels(patch, followers, conv.output, part, taken, suffix))
    return patch.replace(pool.output, patch.op("Concat", *results, axis=1))


def _input_of_groups(patch: Patch, conv: Node, groups: range) -> Value:
    if len(groups) == conv.attr("group"):
        return conv.input(0)
    width = parameter_shape(conv.input(1))[1]
    return patch.op("Slice", conv.input(0), starts=[groups.start * width], ends=[groups.stop * width], axes=[1])


def _channel_bytes(result: Value) -> int:
    *rows, width = fixed_dims(known_shape(result)[2:], "the height and width of its result are dynamic")
    return math.prod(rows) * round_up(width * 2, 16)  # fp16, each row aligned to 16 bytes


def _require_hardware(conv: Node, pool: Node, context: Context[Options]) -> None:
    for node in (conv, pool):
        if obstacles := hardware_obstacles(node, context.target):
            raise Refusal(f"the target does not run the {node.op} in hardware: {obstacles[0]}")
    if context.options.keep_fused and pool.op == "MaxPool":
        sides = [side for value in (conv.input(0), conv.output, pool.output) for side in known_shape(value)[2:]]
        fused = (
            windows_of(conv) == (Window(kernel=3, begin=1, end=1),) * 2
            and [window._replace(ceil_mode=False) for window in windows_of(pool)] == [Window(kernel=2, stride=2)] * 2
            and all(side % 2 == 0 for side in sides)
        )
        require(not fused, "the device runs this Conv and MaxPool as one op, so the Conv's result is never stored")


def _choose_tile(conv: Node, channels: int, channel_bytes: int, options: Options) -> int:
    limit = format_size(options.limit)
    per_group = channels // conv.attr("group")
    divisors = [t for t in options.tiles if t < channels and channels % t == 0]
    usable = [t for t in divisors if max(t, per_group) % min(t, per_group) == 0]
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
        "Tiles a grouped Conv on group boundaries, and never makes a single tile. "
        "Size alone decides, unless the target limits which Convs and pools run in hardware."
    ),
    example=(
        "y = MaxPool(Relu(Conv(x, W)))",
        "y = Concat(MaxPool(Relu(Conv(x, W[:64]))), MaxPool(Relu(Conv(x, W[64:]))))",
    ),
    lowering=True,
)
