"""Reductions, and the normalizations that rest on them."""

from collections.abc import Collection
from functools import partial

from optimizer.graph import Node, Refusal, Shape, Value, require
from optimizer.graph.dims import unknown_shape
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.ops.arguments import axis_of, listed_axes, reduced_axes
from optimizer.ops.cuts import Cut, Reach, Tile, aligned, along
from optimizer.ops.registry import Op, register
from optimizer.ops.standard.elementwise import like_first_input
from optimizer.ops.traits import GLOBAL_POOLS, REDUCTIONS, is_channelwise

_MERGERS = {
    "GlobalAveragePool": "Add",
    "GlobalMaxPool": "Max",
    "ReduceMax": "Max",
    "ReduceMean": "Add",
    "ReduceMin": "Min",
    "ReduceSum": "Add",
}


def _reduced(node: Node, axes: Collection[int]) -> Shape:
    dims, keeps = enumerate(known_shape(node.input())), node.attr("keepdims", 1)
    return tuple(1 if axis in axes else dim for axis, dim in dims if keeps or axis not in axes)


def _reduce(node: Node) -> Shape | None:
    try:
        axes = listed_axes(node)
    except Refusal:
        return unknown_shape(node.input().rank) if node.attr("keepdims") else None
    if node.input().shape is None and axes is None and not node.attr("keepdims"):
        return ()
    return _reduced(node, reduced_axes(node))


def _cut_reduction(node: Node, axis: int) -> Cut:
    if node.attr("keepdims", 1):
        return along(node, axis)
    reduced = reduced_axes(node)
    return along(node, axis, [each for each in range(len(fixed_shape(node.input()))) if each not in reduced][axis])


def _partial_reductions(node: Node) -> list[Cut]:
    def build(size: int, tile: Tile) -> list[Value]:
        (part,) = tile.copy()
        if node.op not in ("GlobalAveragePool", "ReduceMean"):
            return [part]
        return [tile.builder.op("Mul", part, tile.builder.scalar(tile.rows.length / size, part.dtype))]

    shape = fixed_shape(node.input())
    return [
        Cut(None, shape[axis], {0: Reach(axis)}, partial(build, shape[axis]), combine=_MERGERS[node.op])
        for axis in reduced_axes(node)
    ]


def _batch_normalization(node: Node) -> list[Shape | None]:
    return [node.input(0).shape] + [node.input(3).shape] * 4


def _layer_normalization(node: Node) -> list[Shape | None]:
    shape, axis = known_shape(node.input()), axis_of(node)
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


def _cut_per_channel(node: Node, axis: int) -> Cut:
    require(is_channelwise(node, len(fixed_shape(node.output))), "it takes statistics over the whole batch")
    require(axis < 2 or node.op == "BatchNormalization", "it takes statistics over all rows")
    parameters = {position: Reach(0) for position in range(1, len(node.inputs))} if axis == 1 else {}
    return along(node, axis)._replace(inputs={0: Reach(axis), **parameters})


def _cut_normalization(node: Node, axis: int) -> Cut:
    one_axis = node.op.endswith("Softmax") and node.opset >= 13
    require(axis != axis_of(node) if one_axis else axis < axis_of(node), "it normalizes over that axis")
    return aligned(node, axis, range(len(node.inputs)))


register(REDUCTIONS | GLOBAL_POOLS, Op(_reduce, cut=_cut_reduction))
register(_MERGERS, Op(_reduce, cut=_cut_reduction, partial_cuts=_partial_reductions))
register("ArgMax ArgMin", Op(lambda node: _reduced(node, [axis_of(node)])))
register("BatchNormalization", Op(_batch_normalization, cut=_cut_per_channel))
register("InstanceNormalization", Op(like_first_input, cut=_cut_per_channel))
register("LayerNormalization", Op(_layer_normalization, lambda node: node.attr("stash_type"), cut=_cut_normalization))
register("LogSoftmax RMSNormalization Softmax", Op(like_first_input, cut=_cut_normalization))
register("GroupNormalization Hardmax LpNormalization MeanVarianceNormalization", Op(like_first_input))
