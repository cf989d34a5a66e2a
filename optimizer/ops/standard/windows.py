"""Ops that slide a window: convolutions and pools."""

import math
from functools import partial, reduce
from typing import cast

from onnx import TensorProto

from optimizer.graph import Dim, Node, Refusal, Shape, Value, require
from optimizer.graph.dims import unknown, unknown_shape
from optimizer.graph.dims.order import arguments
from optimizer.graph.operands import fixed_shape, fixed_size
from optimizer.graph.refusal import Contradiction
from optimizer.graph.windows import Window, window_attributes, windows_of
from optimizer.ops.cuts import Cut, Grid, Reach, Rows, Tile, along
from optimizer.ops.elements import elements
from optimizer.ops.equalities import agreed
from optimizer.ops.floors import larger, note_floor, truncated_quotient
from optimizer.ops.registry import Op, like, register
from optimizer.ops.traits import POOLS

_CHANNEL_BLOCK = 16
"""Vectorized convolutions work on blocks of up to this many channels."""


def _conv(node: Node) -> Shape | None:
    source, weights = node.input(0), node.input(1)
    shape = source.shape or unknown_shape(weights.rank)
    kernel = weights.shape or unknown_shape(source.rank)
    if shape is None or kernel is None:
        return None
    agreed(node, "the ranks of its input and its weights", len(shape), len(kernel))
    groups = node.attrs.get("group", 1)
    reads, makes = kernel[1] * groups, kernel[0]
    if node.op == "ConvTranspose":
        reads, makes = makes, reads
    agreed(node, "the channels of its input and of its weights", shape[1], reads)
    sizes = _window_positions(node, shape[2:])
    for size in sizes:
        if isinstance(size, int) and size < 1:
            raise Contradiction(f"an input of {list(shape)} is too small for its kernel")
        note_floor(node, size, 1)
    return shape[0], makes, *sizes


def _pool(node: Node) -> list[Shape | None]:
    shape = node.input().shape or tuple(unknown() for _ in range(2 + len(node.attr("kernel_shape"))))
    sizes = _window_positions(node, shape[2:])
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Contradiction(f"an input of {list(shape)} is too small for its kernel")
    return [shape[:2] + sizes] * 2


def _window_positions(node: Node, sizes: Shape) -> Shape:
    try:
        windows = windows_of(node)
    except Refusal:
        return _unpadded_positions(node, sizes)
    return tuple(_positions(node, window, size) for window, size in zip(windows, sizes, strict=True))


def _positions(node: Node, window: Window, size: Dim) -> Dim:
    shortfall = window.span - window.begin - window.end - 1
    if node.op not in POOLS or window.ceil_mode or window.stride == 1 or shortfall <= 0:
        return window.output_size(size)
    # Where the input is smaller than the window, onnxruntime's pools round the count towards zero.
    if shortfall < window.stride and size != 0:
        counts = [window.output_size(each) for each in arguments("max", size)]
        return reduce(partial(larger, node.graph), counts, cast("Dim", 1))
    steps = truncated_quotient(node.graph, size - shortfall - 1, window.stride)
    return unknown() if steps is None else steps + 1


def _unpadded_positions(node: Node, sizes: Shape) -> Shape:
    """The sizes that follow from the attributes even where the pads do not."""
    if wanted := node.attrs.get("output_shape"):
        return tuple(wanted[-len(sizes) :])
    is_dilated = any(step > 1 for step in node.attrs.get("dilations", ()))
    is_plain = node.op != "ConvTranspose" and not is_dilated and not node.attrs.get("ceil_mode")
    if is_plain and node.attrs.get("auto_pad", "").startswith("SAME"):
        strides = node.attrs.get("strides") or (1,) * len(sizes)
        return tuple((size + stride - 1) // stride for size, stride in zip(sizes, strides, strict=True))
    return tuple(unknown() for _ in sizes)


def _short_time_transform(node: Node) -> Shape:
    batch, length = (node.input().shape or (unknown(), unknown()))[:2]
    window, step = node.optional_input(2), elements(node.input(1))
    frame = elements(node.optional_input(3)) or (window and window.shape)
    if not frame:
        return batch, unknown(), unknown(), 2
    steps = truncated_quotient(node.graph, length - frame[0], step[0]) if step else None
    return batch, unknown() if steps is None else steps + 1, frame[0] // 2 + 1 if node.attr("onesided") else frame[0], 2


def _conv_macs(node: Node) -> int:
    swept = node.input(0) if node.op == "ConvTranspose" else node.output
    return fixed_size(swept) * math.prod(fixed_shape(node.input(1))[1:])


def _cut_convolution(node: Node, axis: int) -> Cut:
    if axis != 1:
        return _cut_window(node, axis)
    require(node.op == "Conv", f"{node.proto.op_type} is not cut by channels")
    channels, groups = fixed_shape(node.output)[1], node.attr("group")
    filters = {position: Reach(0) for position in (1, 2) if node.optional_input(position)}
    if groups == 1:
        return Cut(1, channels, filters, direction="channels", grid=_channel_grid(channels))
    require(groups == channels, "a tile would cut across its groups")
    inputs = {0: Reach(1, fixed_shape(node.input(1))[1]), **filters}
    return Cut(1, channels, inputs, lambda tile: tile.copy(group=tile.rows.length), "channels", _channel_grid(channels))


def _channel_grid(channels: int) -> Grid:
    return Grid(_CHANNEL_BLOCK if channels % _CHANNEL_BLOCK == 0 and channels >= 4 * _CHANNEL_BLOCK else 1)


def _partial_convolutions(node: Node) -> list[Cut]:
    def build(tile: Tile) -> list[Value]:
        return tile.builder.copy(node, tile.inputs[:2] if tile.rows.start else tile.inputs)  # one tile adds the bias

    channels, inputs = fixed_shape(node.input())[1], {0: Reach(1), 1: Reach(1)}
    return [Cut(None, channels, inputs, build, "channels", _channel_grid(channels))] if node.attr("group") == 1 else []


def _cut_window(node: Node, axis: int) -> Cut:
    """A convolution or pool. Along a spatial axis, only the tiles at the true edges keep their padding."""
    if axis < 2:
        return along(node, axis)
    windows = windows_of(node)
    window, size = windows[axis - 2], fixed_shape(node.output)[axis]
    require(window.output_size(fixed_shape(node.input())[axis]) == size, "runtimes disagree on the size of its result")
    require(min(window.begin, window.end) >= 0, "its padding is negative")
    stride = window.stride
    # Claiming the rows that a stride skips makes neighbouring tiles meet, which saves a Split.
    span = window.span if window.ceil_mode else max(window.span, stride)
    if window.transposed and span > stride and node.opset >= 7 and node.output.dtype == TensorProto.FLOAT:
        return _overlap_add(node, axis, windows)
    if window.transposed:
        reach = Reach(axis, 1, window.begin - span + stride, window.begin + stride - 1, stride)
    else:
        require(max(window.begin, window.end) < window.span, "some of its windows lie wholly in the padding")
        reach = Reach(axis, stride, -window.begin, span - stride - window.begin)

    def build(tile: Tile) -> list[Value]:
        tiled = [*windows[: axis - 2], _tile_window(window, tile.rows, tile.given), *windows[axis - 1 :]]
        return tile.copy(**window_attributes(tiled))

    return Cut(axis, size, {0: reach}, build, "rows", Grid(stride, -window.begin) if window.transposed else Grid())


def _overlap_add(node: Node, axis: int, windows: tuple[Window, ...]) -> Cut:
    """A ConvTranspose that reads each row once. What a tile adds to the rows after its own is passed on."""
    window, shape = windows[axis - 2], fixed_shape(node.output)
    offset = window.begin + window.stride - 1

    def scatter(tile: Tile) -> Value:
        is_last = tile.given.stop == fixed_shape(node.input())[axis]
        own = window._replace(begin=0, end=0, output_padding=window.output_padding if is_last else 0)
        attributes = window_attributes([*windows[: axis - 2], own, *windows[axis - 1 :]])
        return tile.builder.copy(node, tile.inputs[:2], **attributes)[0]

    def build(tile: Tile) -> list[Value]:
        builder, carry = tile.builder, tile.carry
        sums, skipped = carry.partial_sums, 0
        if sums is None:
            sums, skipped = scatter(tile), window.begin
        elif tile.given.stop > carry.rows_read:
            ahead = carry.rows_read * window.stride - window.begin - tile.rows.start
            fresh = builder.pad(scatter(tile), axis, ahead, 0)
            padded = builder.pad(sums, axis, 0, fixed_shape(fresh)[axis] - fixed_shape(sums)[axis])
            sums = builder.op("Add", fresh, padded)
        sizes = [skipped, tile.rows.length, fixed_shape(sums)[axis] - skipped - tile.rows.length]
        parts = builder.split(sums, axis, [size for size in sizes if size])
        result, carry.partial_sums, carry.rows_read = parts[bool(skipped)], parts[-1], tile.given.stop
        if len(tile.inputs) > 2 and (bias := tile.inputs[2]) is not None:
            result = builder.op("Add", result, builder.reshape(bias, [shape[1], *[1] * len(windows)]))
        return [result]

    reach = Reach(axis, 1, offset, offset, window.stride, once=True)
    return Cut(axis, shape[axis], {0: reach}, build, "rows", Grid(window.stride, -window.begin), keeps_op=False)


def _tile_window(window: Window, rows: Rows, given: Rows) -> Window:
    if window.transposed:
        begin = rows.start + window.begin - given.start * window.stride
        end = (given.stop - 1) * window.stride + window.span - window.begin - rows.stop
        return window._replace(begin=begin, end=max(end, 0), output_padding=max(-end, 0))
    begin = given.start + window.begin - rows.start * window.stride
    overhang = (rows.stop - 1) * window.stride + window.span - window.begin - given.stop
    return window._replace(begin=begin, end=min(max(overhang, 0), window.end))


register("Conv", Op(_conv, macs=_conv_macs, cut=_cut_convolution, partial_cuts=_partial_convolutions))
register("ConvInteger ConvTranspose", Op(_conv, macs=_conv_macs, cut=_cut_convolution))
register("QLinearConv", like("ConvInteger", (0, 3)))
register("DeformConv", Op(macs=_conv_macs))
register(POOLS, Op(_pool, cut=_cut_window))
register("STFT", Op(_short_time_transform))
