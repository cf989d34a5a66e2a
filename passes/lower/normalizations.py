"""Normalizations as means and arithmetic. The variance is taken around the mean, which loses no digits."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, fixed_dims, known_shape
from optimizer.ops.arguments import axis_of
from optimizer.ops.traits import is_training
from optimizer.rewrite import require

from .speller import Speller, spelling


@spelling("LayerNormalization")
def spell_layer_normalization(s: Speller, node: Node) -> list[Value]:
    """LayerNormalization(x) = (x - mean(x)) / Sqrt(variance(x) + epsilon) * scale + bias"""
    normal, mean, spread = _standardized(s, node, node.input(), _last_axes(node))
    y = s("Mul", s.cast(normal, node.output.dtype), node.input(1))
    results = [s("Add", y, bias) if (bias := node.optional_input(2)) else y]
    if len(node.outputs) > 1:
        results += [s.cast(each, node.attr("stash_type")) for each in (mean, s("Reciprocal", spread))]
    return results


@spelling("RMSNormalization")
def spell_rms_normalization(s: Speller, node: Node) -> Value:
    """RMSNormalization(x) = x / Sqrt(mean(x^2) + epsilon) * scale"""
    x, scale = _stashed(s, node, node.input()), node.input(1)
    return s("Mul", s.cast(s("Div", x, _spread(s, node, x, _last_axes(node))), scale.dtype), scale)


@spelling("InstanceNormalization")
def spell_instance_normalization(s: Speller, node: Node) -> Value:
    """InstanceNormalization(x) = (x - mean(x)) / Sqrt(variance(x) + epsilon) * scale + bias, over each image."""
    normal, _, _ = _standardized(s, node, node.input(), range(2, len(known_shape(node.input()))))
    return _scaled(s, s.cast(normal, node.output.dtype), node.input(1), node.input(2))


@spelling("GroupNormalization")
def spell_group_normalization(s: Speller, node: Node) -> Value:
    """GroupNormalization(x) = InstanceNormalization of x with the channels of each group on one axis."""
    x, groups = node.input(), node.attr("num_groups")
    batch, channels, *image = known_shape(x)
    [channels] = fixed_dims([channels], "its number of channels is dynamic")
    is_fixed = all(isinstance(size, int) for size in image)
    inner = [channels // groups * math.prod(image)] if is_fixed else [channels // groups, *image]
    normal, _, _ = _standardized(s, node, s.reshape(x, [batch, groups, *inner]), range(2, 2 + len(inner)))
    normal, scale, bias = s.cast(normal, x.dtype), node.input(1), node.input(2)
    if node.opset < 21:  # it has a scale for each group
        return s.reshape(_scaled(s, normal, scale, bias), known_shape(x), x)
    return _scaled(s, s.reshape(normal, known_shape(x), x), scale, bias)


@spelling("BatchNormalization")
def spell_batch_normalization(s: Speller, node: Node) -> Value:
    """BatchNormalization(x) = (x - mean) * (scale / Sqrt(variance + epsilon)) + bias"""
    require(not is_training(node) and node.attr("spatial", 1), "it is in training mode, or not spatial")
    x = s.widened(node.input())
    if all(value.const is not None for value in node.reads()[1:]):  # here, since the target may lack Sqrt and Div
        gain, bias, mean, variance = (constant_array(value).astype(float) for value in node.reads()[1:])
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + node.attr("epsilon"))
        factor, offset, centre = (s.patch.constant(each, x.dtype) for each in (scale, bias, mean))
    else:
        given, offset, centre, spread = (s.cast(value, x.dtype) for value in node.reads()[1:])
        factor = s("Div", given, s("Sqrt", s("Add", spread, node.attr("epsilon"))))
    return s.cast(_scaled(s, s("Sub", x, _for_channels(s, centre, x)), factor, offset), node.output.dtype)


@spelling("MeanVarianceNormalization")
def spell_mean_variance_normalization(s: Speller, node: Node) -> Value:
    """MeanVarianceNormalization(x) = (x - mean(x)) / (Sqrt(variance(x)) + epsilon)"""
    x, axes = s.widened(node.input()), node.attr("axes") or None
    centred = s("Sub", x, s("ReduceMean", x, axes=axes))
    spread = s("Add", s("Sqrt", s("ReduceMean", s("Pow", centred, 2), axes=axes)), node.attr("epsilon", 1e-9))
    return s.cast(s("Div", centred, spread), node.output.dtype)


@spelling("LpNormalization")
def spell_lp_normalization(s: Speller, node: Node) -> Value:
    """LpNormalization(x) = x / norm(x), and 0 where the norm is."""
    x = s.widened(node.input())
    norm = s("ReduceL1" if node.attr("p") == 1 else "ReduceL2", x, axes=[axis_of(node)])
    is_nonzero = s.cast(s.cast(norm, TensorProto.BOOL), x.dtype)
    return s.cast(s("Div", s("Mul", x, is_nonzero), s("Add", norm, s("Sub", 1, is_nonzero))), node.output.dtype)


def _last_axes(node: Node) -> range:
    if node.input().rank is None and node.attr("axis") < 0:
        return range(node.attr("axis"), 0)
    return range(axis_of(node), len(known_shape(node.input())))


def _stashed(s: Speller, node: Node, x: Value) -> Value:
    return s.cast(x, TensorProto.DOUBLE) if node.attr("stash_type") == TensorProto.DOUBLE else s.widened(x)


def _standardized(s: Speller, node: Node, x: Value, axes: Iterable[int]) -> tuple[Value, Value, Value]:
    """Also returns the mean and the standard deviation."""
    x = _stashed(s, node, x)
    centred = s("Sub", x, mean := s("ReduceMean", x, axes=list(axes)))
    spread = _spread(s, node, centred, axes)
    return s("Div", centred, spread), mean, spread


def _spread(s: Speller, node: Node, x: Value, axes: Iterable[int]) -> Value:
    return s("Sqrt", s("Add", s("ReduceMean", s("Pow", x, 2), axes=list(axes)), node.attr("epsilon")))


def _scaled(s: Speller, x: Value, scale: Value, bias: Value) -> Value:
    return s("Add", s("Mul", x, _for_channels(s, scale, x)), _for_channels(s, bias, x))


def _for_channels(s: Speller, vector: Value, x: Value) -> Value:
    ones = [1] * (len(known_shape(x)) - 2)
    if vector.const is not None:
        return s.patch.constant(vector.const.reshaped([vector.const.size, *ones]))
    return s("Reshape", vector, shape=[-1, *ones])
