"""The ways in which each op can be computed in tiles."""

import math
from collections.abc import Callable, Iterable

from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import fixed_shape, operand
from optimizer.ops.analyses.rounding import require_no_tie_after
from optimizer.ops.features import require_familiar
from optimizer.ops.traits import BROADCASTING, GLOBAL_POOLS, POOLS, REDUCTIONS, RESHAPES, UNARY
from optimizer.rewrite import Refusal, require
from passes.simplify.facts import axis_of
from passes.tiling.cut import Cut, Direction, Grid, Reach, Tile
from passes.tiling.spatial_cuts import cut_depth_to_space, cut_pad, cut_resize, cut_slice, cut_window
from passes.vpu.channels import is_channelwise

CHANNEL_BLOCK = 16
"""Vectorized convolutions work on blocks of up to this many channels."""

_ATTENTION_WINDOWS = ("left_window_size", "right_window_size")
_MERGERS = {
    "GlobalAveragePool": "Add",
    "GlobalMaxPool": "Max",
    "ReduceMax": "Max",
    "ReduceMean": "Add",
    "ReduceMin": "Min",
    "ReduceSum": "Add",
}


def cuts_of(node: Node) -> tuple[list[Cut], str]:
    """Every cut of a node, and the reason why its longest axis that has none has none."""
    try:
        if node.op not in _ALONG_AXIS:
            raise Refusal(f"{node.op} cannot be computed in tiles")
        require_familiar(node, _ATTENTION_WINDOWS)
        for value in (*node.reads(), *(value for value in node.outputs if value.name)):
            require(value.const is not None or 0 not in fixed_shape(value), f"'{value.name}' is empty")
        require(node.op == "Split" or not any(value.name for value in node.outputs[1:]), "it has several outputs")
    except Refusal as refusal:
        return [], refusal.reason
    cuts, reason, shape = [], "", fixed_shape(node.output)
    for axis in sorted(range(len(shape)), key=shape.__getitem__):
        try:
            cuts += [_ALONG_AXIS[node.op](node, axis)] if shape[axis] > 1 else []
        except Refusal as refusal:
            reason = refusal.reason
    try:
        cuts += [cut for cut in _partial_results(node) if cut.size > 1]
    except Refusal as refusal:
        reason = refusal.reason
    return cuts, reason


def _aligned(node: Node, axis: int, positions: Iterable[int], direction: Direction | None = None) -> Cut:
    """Cut those of these inputs that, aligned with the result at their last axes, do not broadcast along `axis`."""
    shape, inputs = fixed_shape(node.output), {}
    for position in positions:
        if (value := node.optional_input(position)) is not None:
            own = len(fixed_shape(value)) - len(shape) + axis
            if own >= 0 and fixed_shape(value)[own] > 1:
                inputs[position] = Reach(own)
    return Cut(axis, shape[axis], inputs, direction=direction)


def _same(node: Node, axis: int, source: int | None = None) -> Cut:
    return Cut(axis, fixed_shape(node.output)[axis], {0: Reach(axis if source is None else source)})


def _broadcasting(node: Node, axis: int) -> Cut:
    require(node.opset >= 7, "it broadcasts by the rules of an opset before 7; pass --opset")
    return _aligned(node, axis, range(len(node.inputs)))


def _per_channel(node: Node, axis: int) -> Cut:
    require(is_channelwise(node, len(fixed_shape(node.output))), "it takes statistics over the whole batch")
    require(axis < 2 or node.op == "BatchNormalization", "it takes statistics over all rows")
    parameters = {position: Reach(0) for position in range(1, len(node.inputs))} if axis == 1 else {}
    return _same(node, axis)._replace(inputs={0: Reach(axis), **parameters})


def _across_channels(node: Node, axis: int) -> Cut:
    require(axis != 1, "it mixes channels")
    return _same(node, axis)


def _quantization(node: Node, axis: int) -> Cut:
    require(not node.attr("block_size"), "it is quantized in blocks")
    if math.prod(fixed_shape(node.input(1))) == 1 or axis != axis_of(node):
        return _same(node, axis)
    parameters = {position: Reach(0) for position in (1, 2) if node.optional_input(position)}
    return _same(node, axis)._replace(inputs={0: Reach(axis), **parameters})


def _normalization(node: Node, axis: int) -> Cut:
    one_axis = node.op.endswith("Softmax") and node.opset >= 13
    require(axis != axis_of(node) if one_axis else axis < axis_of(node), "it normalizes over that axis")
    return _aligned(node, axis, range(len(node.inputs)))


def _concat_or_split(node: Node, axis: int) -> Cut:
    require(axis != axis_of(node), "it joins or splits along that axis")
    return _aligned(node, axis, range(len(node.inputs)) if node.op == "Concat" else [0])


def _transpose(node: Node, axis: int) -> Cut:
    return _same(node, axis, (node.attr("perm") or range(len(fixed_shape(node.output)))[::-1])[axis])


def _reshape(node: Node, axis: int) -> Cut:
    before, after = fixed_shape(node.input()), fixed_shape(node.output)
    outer = math.prod(after[:axis])
    kept = [each for each, size in enumerate(before) if size == after[axis] and math.prod(before[:each]) == outer]
    require(kept, "it merges or divides that axis")

    def build(tile: Tile) -> list[Value]:
        assert tile.inputs[0] is not None
        return [tile.builder.op("Reshape", tile.inputs[0], shape=[*after[:axis], tile.rows.length, *after[axis + 1 :]])]

    return _same(node, axis, kept[0])._replace(build=build)


def _pool(node: Node, axis: int) -> Cut:
    return _same(node, axis) if axis < 2 else cut_window(node, axis)


def _convolution(node: Node, axis: int) -> Cut:
    if axis != 1:
        return _pool(node, axis)
    require(node.op == "Conv", f"{node.op} is not cut by channels")
    channels, groups = fixed_shape(node.output)[1], node.attr("group")
    filters = {position: Reach(0) for position in (1, 2) if node.optional_input(position)}
    if groups == 1:
        return Cut(1, channels, filters, direction="channels", grid=_channel_grid(channels))
    require(groups == channels, "a tile would cut across its groups")
    inputs = {0: Reach(1, fixed_shape(node.input(1))[1]), **filters}
    return Cut(1, channels, inputs, lambda tile: tile.copy(group=tile.rows.length), "channels", _channel_grid(channels))


def _channel_grid(channels: int) -> Grid:
    return Grid(CHANNEL_BLOCK if channels % CHANNEL_BLOCK == 0 and channels >= 4 * CHANNEL_BLOCK else 1)


def _matmul(node: Node, axis: int) -> Cut:
    require(min(len(fixed_shape(node.input(side))) for side in (0, 1)) >= 2, "it multiplies by a vector")
    from_end = len(fixed_shape(node.output)) - axis
    if from_end == 2:
        return _aligned(node, axis, [0], "rows")
    return _aligned(node, axis, [1] if from_end == 1 else [0, 1], "channels")


def _gemm(node: Node, axis: int) -> Cut:
    require(node.input().rank == 2, "its first input is not a matrix")
    cut = _aligned(node, axis, [2], "channels" if axis else "rows")
    transposed = node.attr("transB" if axis else "transA")
    return cut._replace(inputs={axis: Reach(1 - axis if transposed else axis), **cut.inputs})


def _attention(node: Node, axis: int) -> Cut:
    require(not any(node.inputs[4:]), "it has a cache")
    query, key = fixed_shape(node.input(0)), fixed_shape(node.input(1))
    if axis == len(query) - 2:
        windowed = any(node.attr(name, -1) >= 0 for name in _ATTENTION_WINDOWS)
        require(not node.attr("is_causal") and not windowed, "its mask depends on the position of each query")
        inputs, mask_axis = {0: Reach(axis)}, -2
    else:
        require(axis < len(query) - 2 and query[axis] == key[axis], "its heads are merged or share their keys")
        require(axis == 0 or "q_num_heads" not in node.attrs, "it states its number of heads")
        inputs, mask_axis = dict.fromkeys(range(3), Reach(axis)), axis - 4
    mask = fixed_shape(node.input(3)) if node.optional_input(3) else ()
    if len(mask) + mask_axis >= 0 and mask[mask_axis] > 1:
        inputs[3] = Reach(len(mask) + mask_axis)
    return Cut(axis, query[axis], inputs, direction="rows" if mask_axis == -2 else "channels")


def _reduced_axes(node: Node) -> list[int]:
    rank = len(fixed_shape(node.input()))
    if node.op in GLOBAL_POOLS:
        return list(range(2, rank))
    axes = operand(node, "axes") or ([] if node.attr("noop_with_empty_axes") else range(rank))
    return [axis % rank for axis in axes]


def _reduction(node: Node, axis: int) -> Cut:
    if node.attr("keepdims", 1):
        return _same(node, axis)
    reduced = _reduced_axes(node)
    return _same(node, axis, [each for each in range(len(fixed_shape(node.input()))) if each not in reduced][axis])


def _partial_results(node: Node) -> list[Cut]:
    """Cuts along an axis that the node sums over."""
    if node.op not in (*_MERGERS, "Conv", "MatMul"):
        return []
    shape = fixed_shape(node.input())
    require(node.opset >= 8, "merging partial results needs opset 8; pass --opset")
    require(node.output.dtype in (TensorProto.FLOAT, TensorProto.DOUBLE), "partial sums of its type lose precision")
    if _MERGERS.get(node.op, "Add") == "Add":
        require_no_tie_after(node.output)
    if node.op == "Conv":
        inputs = {0: Reach(1), 1: Reach(1)}
        cut = Cut(None, shape[1], inputs, _partial_convolution, "channels", _channel_grid(shape[1]))
        return [cut] if node.attr("group") == 1 else []
    if node.op == "MatMul":
        inputs = {0: Reach(len(shape) - 1), 1: Reach(max(len(fixed_shape(node.input(1))) - 2, 0))}
        return [Cut(None, shape[-1], inputs, direction="channels")]
    return [
        Cut(None, shape[axis], {0: Reach(axis)}, _partial_reduction(shape[axis]), combine=_MERGERS[node.op])
        for axis in _reduced_axes(node)
    ]


def _partial_convolution(tile: Tile) -> list[Value]:
    """Only the first tile adds the bias."""
    return tile.builder.copy(tile.node, tile.inputs[:2] if tile.rows.start else tile.inputs)


def _partial_reduction(size: int) -> Callable[[Tile], list[Value]]:
    def build(tile: Tile) -> list[Value]:
        (part,) = tile.copy()
        if tile.node.op not in ("GlobalAveragePool", "ReduceMean"):
            return [part]
        return [tile.builder.op("Mul", part, tile.builder.scalar(tile.rows.length / size, part.dtype))]

    return build


_ALONG_AXIS: dict[str, Callable[[Node, int], Cut]] = {
    **dict.fromkeys(UNARY, _same),
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(POOLS, _pool),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(REDUCTIONS | GLOBAL_POOLS, _reduction),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "QLinearConv"), _convolution),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _per_channel),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax"), _normalization),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantization),
    **dict.fromkeys(("Concat", "Split"), _concat_or_split),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), cut_depth_to_space),
    **dict.fromkeys(("Resize", "Upsample"), cut_resize),
    "Attention": _attention,
    "Gemm": _gemm,
    "LRN": _across_channels,
    "MatMul": _matmul,
    "Pad": cut_pad,
    "Slice": cut_slice,
    "Transpose": _transpose,
}
