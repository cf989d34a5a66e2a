"""Ops that measure, select or move elements."""

import itertools

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.dims import bounds
from optimizer.graph.operands import constant_array, fixed_dims, known_shape, operand
from optimizer.ops.arguments import axis_of, pads_of, pads_operand, positive_axes, split_sizes
from optimizer.ops.elements import elements
from optimizer.ops.floors import ordered
from optimizer.rewrite import require

from .speller import END, Speller, spelling


@spelling("Shape")
def spell_shape_range(s: Speller, node: Node) -> Value | None:
    """Shape(x, start, end) = Shape(x)[start:end]"""
    if not node.attrs:
        return None
    return s.slice(s("Shape", node.input()), 0, node.attr("start"), node.attr("end", END))


@spelling("Reshape")
def spell_allowzero(s: Speller, node: Node) -> Value | None:
    """Reshape(x, sizes, allowzero=1) = Reshape(x, sizes) where no 0 can copy another size; else x is emptied first."""
    if not node.attr("allowzero"):
        return None
    x, sizes = node.input(0), node.input(1)
    entries, own = elements(sizes), dict(enumerate(x.shape or ()))
    means_the_same = entries is not None and (
        -1 in entries  # which the op forbids beside a 0
        or all(
            own.get(axis) == size or bounds(size)[1] < 0 or ordered(node.graph, 1, size)
            for axis, size in enumerate(entries)
        )
    )
    return s("Reshape", x, sizes) if means_the_same else s.reshape_exactly(x, sizes)


@spelling("Reshape")
def spell_scalar_reshape(s: Speller, node: Node) -> Value | None:
    """Reshape(x, []) = Squeeze(x)"""
    if node.output.shape != ():
        return None
    return s("Squeeze", node.input(), axes=list(range(len(known_shape(node.input())))) or None)


@spelling("Flatten", "Squeeze", "Unsqueeze")
def spell_as_reshape(s: Speller, node: Node) -> Value:
    """Flatten(x) = Reshape(x, its result's shape), and so for Squeeze and Unsqueeze."""
    return s.reshape(node.input(), known_shape(node.output))


@spelling("Trilu")
def spell_trilu(s: Speller, node: Node) -> Value:
    """Trilu(x, k) = Where(column - row < k, 0, x), and with > for the lower triangle."""
    x, diagonal = node.input(), node.optional_input(1)
    rows = s("Unsqueeze", s.positions(x, -2), axes=[1])
    # The distance is compared, since a sum with a huge k would overflow.
    distance = s("Sub", s.positions(x, -1), rows)
    is_outside = s("Less" if node.attr("upper") else "Greater", distance, diagonal or 0)
    return s("And", s("Not", is_outside), x) if x.dtype == TensorProto.BOOL else s("Where", is_outside, 0, x)


@spelling("Split")
def spell_split(s: Speller, node: Node) -> list[Value]:
    """Split(x) = x[:a], x[a:b], x[b:], with the bounds computed at run time if need be."""
    x, axis, count = node.input(), node.attr("axis"), len(node.outputs)
    sizes = split_sizes(node, known_shape(x)[axis])
    ends: list[int | Value]
    if all(isinstance(size, int) for size in sizes):
        ends = list(itertools.accumulate(fixed_dims(sizes, "")))
    elif given := node.optional_input(1):
        parts = [s.slice(given, 0, index, index + 1) for index in range(count)]
        ends = list(itertools.accumulate(parts, lambda total, part: s("Add", total, part)))
    else:
        part = s("Div", s("Add", s.size(x, axis), count - 1), count)
        ends = [part, *(s("Mul", part, index) for index in range(2, count + 1))]
    return [s.slice(x, axis, start, end) for start, end in itertools.pairwise([0, *ends[:-1], END])]


@spelling("Pad")
def spell_cropping_pad(s: Speller, node: Node) -> Value | None:
    """Pad(x, pads) = Pad(Slice(x), the pads that are positive)"""
    pads, x = pads_of(node), node.input()
    if min(pads_operand(pads), default=0) >= 0:
        return None
    is_mixed = any(begin * end < 0 for begin, end in pads)
    require(node.attr("mode") == "constant" or not is_mixed, "it crops an axis whose elements it also repeats")
    for axis, (begin, end) in enumerate(pads):
        require(ordered(node.graph, -min(begin, end), known_shape(x)[axis]) or begin * end >= 0, "it may crop its fill")
        x = s.slice(x, axis, max(-begin, 0), end if end < 0 else END) if min(begin, end) < 0 else x
    positive = [max(amount, 0) for amount in pads_operand(pads)]
    return s.copy(node, [x, *node.inputs[1:3]], pads=positive)[0] if any(positive) else x


@spelling("Pad")
def spell_pad(s: Speller, node: Node) -> Value:
    """Pad(x) = Concat(the fill, x, the fill) along each axis, where the fill is a constant or slices of x."""
    x, mode = node.input(), node.attr("mode")
    for axis, (begin, end) in enumerate(pads_of(node)):
        require(min(begin, end) >= 0, "it crops")
        if mode == "constant":
            before, after = ([_filling(s, node, x, axis, count)] if count else [] for count in (begin, end))
        else:
            before, after = _repeated_parts(s, x, axis, mode, begin, end)
        x = s("Concat", *before, x, *after, axis=axis) if begin or end else x
    return x


def _filling(s: Speller, pad: Node, x: Value, axis: int, count: int) -> Value:
    shape = list(known_shape(x))
    fill = pad.optional_input(2) or s.patch.constant(operand(pad, "constant_value", 0), x.dtype)
    sizes = [s.integers([count]) if each == axis else s.size(x, each) for each in range(len(shape))]
    shape[axis] = count
    if fill.const is not None and all(isinstance(size, int) for size in shape):
        return s.patch.constant(np.full(fixed_dims(shape, ""), fill.const.array().item()), x.dtype)
    return s("Expand", fill, s("Concat", *sizes, axis=0))


def _repeated_parts(
    s: Speller, x: Value, axis: int, mode: str, begin: int, end: int
) -> tuple[list[Value], list[Value]]:
    if not (begin or end):
        return [], []
    if mode == "edge":
        return [s.slice(x, axis, 0, 1)] * begin, [s.slice(x, axis, -1)] * end
    size = known_shape(x)[axis]
    is_long_enough = ordered(s.patch.graph, max(begin, end) + (mode == "reflect"), size)
    require(is_long_enough, "its input may be shorter than its pads", flag="--input-shape")
    if mode == "wrap":
        return [s.slice(x, axis, -begin)] * bool(begin), [s.slice(x, axis, 0, end)] * bool(end)
    last = size - 1 if isinstance(size, int) else -1

    def backwards(start: int, count: int) -> list[Value]:
        return [s("Gather", x, s.integers(start - np.arange(count)), axis=axis)] if count else []

    return backwards(begin, begin), backwards(last - 1, end)


@spelling("DepthToSpace", "SpaceToDepth")
def spell_block_shuffle(s: Speller, node: Node) -> Value:
    """DepthToSpace(x) = Reshape(Transpose(Reshape(x))), and SpaceToDepth likewise."""
    deep = node.input() if node.op == "DepthToSpace" else node.output
    block, (batch, channels, height, width) = node.attr("blocksize"), known_shape(deep)
    sizes = {"n": batch, "c": channels // block**2, "h": height, "w": width, "y": block, "x": block}
    orders = ["ncyxhw" if node.attr("mode") == "CRD" else "nyxchw", "nchywx"]
    before, after = orders if deep is node.input() else orders[::-1]
    moved = s("Transpose", s.reshape(node.input(), [sizes[x] for x in before]), perm=list(map(before.index, after)))
    return s.reshape(moved, known_shape(node.output))


@spelling("Resize")
def spell_resize_axes(s: Speller, node: Node) -> Value | None:
    """Resize(x, scales, axes) = Resize(x, a scale for every axis), and so with sizes."""
    if not node.attr("axes"):
        return None
    require(node.attr("keep_aspect_ratio_policy") == "stretch", "it keeps the aspect ratio")
    require(node.attr("coordinate_transformation_mode") != "tf_crop_and_resize", "it crops")
    x, rank = node.input(), len(known_shape(node.input()))
    axes = positive_axes(node.attr("axes"), rank)
    if sizes := node.optional_input(3):
        parts = [
            s.slice(sizes, 0, axes.index(i), axes.index(i) + 1) if i in axes else s.size(x, i) for i in range(rank)
        ]
        return s.copy(node, [x, None, None, s("Concat", *parts, axis=0)], axes=None)[0]
    scales = np.ones(rank, np.float32)
    scales[axes] = constant_array(node.input(2))
    return s.copy(node, [x, None, scales], axes=None)[0]


@spelling("DequantizeLinear")
def spell_dequantize(s: Speller, node: Node) -> Value | None:
    """DequantizeLinear(q, scale, zero) = (Cast(q) - Cast(zero)) * scale, where an opset has only one scale."""
    if node.op in s.objections(node):  # a device without the op is better served by the model before quantization
        return None
    q, scale = node.input(0), node.input(1)
    require(q.dtype in (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32), "it is not 8 or 32 bits wide")
    require(not node.attr("block_size") and scale.dtype == node.output.dtype, "it has blocks, or changes the type")

    def aligned(value: Value) -> Value:
        if len(known_shape(scale)) == 0 or scale.shape == (1,):
            return s.reshape(value, [])
        return s("Reshape", value, shape=[-1, *[1] * (len(known_shape(q)) - 1 - axis_of(node))])

    levels = s.cast(q, TensorProto.FLOAT)
    if zero := node.optional_input(2):
        levels = s("Sub", levels, aligned(s.cast(zero, TensorProto.FLOAT)))
    return s.cast(s("Mul", levels, aligned(s.widened(scale))), scale.dtype)
