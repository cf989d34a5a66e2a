"""Cutting the ops that move rows: windows, upsampling, Pad and Slice."""

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, fixed_shape, operand
from optimizer.graph.windows import Window, window_attributes, windows_of
from optimizer.rewrite import require
from passes.tiling.cut import Cut, Grid, Reach, Tile
from passes.tiling.emit.builder import Rows

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_INTERPOLATION_MARGINS = {"nearest": 1, "linear": 1, "bilinear": 1, "cubic": 2}


def cut_window(node: Node, axis: int) -> Cut:
    """A convolution or pool along a spatial axis. Only the tiles at the true edges keep their padding."""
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
            fresh = builder.pad(
                scatter(tile), axis, carry.rows_read * window.stride - window.begin - tile.rows.start, 0
            )
            sums = builder.op(
                "Add", fresh, builder.pad(sums, axis, 0, fixed_shape(fresh)[axis] - fixed_shape(sums)[axis])
            )
        sizes = [skipped, tile.rows.length, fixed_shape(sums)[axis] - skipped - tile.rows.length]
        parts = builder.split(sums, axis, [size for size in sizes if size])
        result, carry.partial_sums, carry.rows_read = parts[bool(skipped)], parts[-1], tile.given.stop
        if len(tile.inputs) > 2 and (bias := tile.inputs[2]) is not None:
            result = builder.op("Add", result, builder.reshape(bias, [shape[1], *[1] * len(windows)]))
        return [result]

    reach = Reach(axis, 1, offset, offset, window.stride, once=True)
    return Cut(axis, shape[axis], {0: reach}, build, "rows", Grid(window.stride, -window.begin))


def _tile_window(window: Window, rows: Rows, given: Rows) -> Window:
    if window.transposed:
        begin = rows.start + window.begin - given.start * window.stride
        end = (given.stop - 1) * window.stride + window.span - window.begin - rows.stop
        return window._replace(begin=begin, end=max(end, 0), output_padding=max(-end, 0))
    begin = given.start + window.begin - rows.start * window.stride
    overhang = (rows.stop - 1) * window.stride + window.span - window.begin - given.stop
    return window._replace(begin=begin, end=min(max(overhang, 0), window.end))


def cut_resize(node: Node, axis: int) -> Cut:
    """Scaling up by a whole factor looks the same at every row, so a tile with a margin gives the same values."""
    before, after = fixed_shape(node.input())[axis], fixed_shape(node.output)[axis]
    factor, rank = after // before, len(fixed_shape(node.output))
    axes = [each % rank for each in node.attr("axes") or range(rank)]
    coordinates = node.attr("coordinate_transformation_mode", "asymmetric")
    require(after == factor * before, "it does not scale up by a whole factor")
    require(node.attr("keep_aspect_ratio_policy", "stretch") == "stretch", "it keeps the aspect ratio")
    require(not node.attr("antialias"), "it antialiases")
    allowed = ("asymmetric", *_CENTRED, *(["align_corners"] if factor == 1 else []))
    require(coordinates in allowed, f"its coordinate mode {coordinates} depends on the whole size")
    sizes = node.optional_input(3)
    if sizes is None and axis in axes:
        scales = node.attr("scales") or constant_array(node.input(len(node.inputs[:3]) - 1)).tolist()
        require(scales[axes.index(axis)] == factor, "it does not scale up by a whole factor")
    rounding = node.attr("nearest_mode", "floor")
    repeats_rows = node.attr("mode") == "nearest" and (
        rounding.startswith("round") if coordinates in _CENTRED else rounding == "floor"
    )
    margin = 0 if repeats_rows or factor == 1 else _INTERPOLATION_MARGINS[node.attr("mode")]

    def build(tile: Tile) -> list[Value]:
        if sizes is not None:
            shape = list(fixed_shape(node.output))
            shape[axis] = tile.given.length * factor
            tile.inputs[3] = tile.builder.integers([shape[each] for each in axes])
        return _cropped(tile, tile.copy()[0], axis, tile.given.start * factor)

    return Cut(axis, after, {0: _upsampling(axis, factor, margin)}, build, grid=Grid(factor))


def cut_depth_to_space(node: Node, axis: int) -> Cut:
    require(axis != 1, "it mixes channels")
    size, block = fixed_shape(node.output)[axis], node.attr("blocksize") if axis else 1
    if node.op == "SpaceToDepth":
        return Cut(axis, size, {0: Reach(axis, block)})

    def build(tile: Tile) -> list[Value]:
        return _cropped(tile, tile.copy()[0], axis, tile.given.start * block)

    return Cut(axis, size, {0: _upsampling(axis, block, 0)}, build, grid=Grid(block))


def cut_pad(node: Node, axis: int) -> Cut:
    shape = fixed_shape(node.input())
    rank, mode, listed = len(shape), node.attr("mode"), operand(node, "pads")
    axes = operand(node, "axes") or range(rank)
    pads = [0] * 2 * rank
    for index, each in enumerate(axes):
        pads[each % rank], pads[rank + each % rank] = listed[index], listed[len(axes) + index]
    begin, end = pads[axis], pads[rank + axis]
    least = max(begin, end, 0) + 1 if mode == "reflect" else 1
    if (begin or end) and mode != "constant":
        require(mode != "wrap" and min(begin, end) >= 0 and least <= shape[axis], "its padding reads distant rows")

    def build(tile: Tile) -> list[Value]:
        own = list(pads)
        own[axis] = begin if tile.rows.start < begin else 0
        own[rank + axis] = end if tile.rows.stop > begin + shape[axis] else 0
        return _cropped(tile, tile.copy(pads=own, axes=None)[0], axis, tile.given.start + begin - own[axis])

    return Cut(axis, shape[axis] + begin + end, {0: Reach(axis, 1, -begin, -begin, least=least)}, build)


def cut_slice(node: Node, axis: int) -> Cut:
    shape, size = fixed_shape(node.input()), fixed_shape(node.output)[axis]
    starts, ends = operand(node, "starts"), operand(node, "ends")
    axes = [each % len(shape) for each in operand(node, "axes") or range(len(starts))]
    if axis not in axes:
        return Cut(axis, size, {0: Reach(axis)})
    index = axes.index(axis)
    steps = list(operand(node, "steps") or [1] * len(axes))
    require(steps[index] > 0, "it reverses the rows")
    first = range(shape[axis])[starts[index] :].start

    def build(tile: Tile) -> list[Value]:
        own_starts, own_ends = list(starts), list(ends)
        own_starts[index], own_ends[index] = 0, tile.given.length
        return tile.copy(starts=own_starts, ends=own_ends, axes=axes, steps=steps)

    return Cut(axis, size, {0: Reach(axis, steps[index], first, first)}, build)


def _upsampling(axis: int, factor: int, margin: int) -> Reach:
    return Reach(axis, 1, -margin * factor, margin * factor + factor - 1, factor)


def _cropped(tile: Tile, result: Value, axis: int, first_row: int) -> list[Value]:
    return [tile.builder.slice(result, axis, Rows(tile.rows.start - first_row, tile.rows.stop - first_row))]
