"""Normalizations by a mean and a variance."""

import math
from functools import partial
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Shape, Value
from optimizer.graph.operands import known_shape
from optimizer.ops.floors import are_positive
from optimizer.rewrite import Patch, require, rule

from ..chains.transposes import inverse, transpose
from ..facts import broadcasts_into, scalar
from .formulas import READABLE, STATISTICS, Axes, Formulas
from .matching import (
    first_patch,
    first_shared,
    possible_results,
    producer_of,
    require_op,
    variable_input,
)
from .polynomial import Polynomial

Weight: TypeAlias = Value | float

_HALF_ROUND_TRIP = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.FLOAT16)
_MOST_READERS = 32  # past that, reading the formula is cheaper than ruling it out
_MOST_SPELT_OUT = 256
"""A uniform scale or bias with more elements is not stored, so that the file does not grow."""


class _Normalization(NamedTuple):
    source: Value
    axes: Axes
    epsilon: float
    is_centred: bool


class _Affine(NamedTuple):
    """`result` is a tensor times `scale`, plus `bias`."""

    result: Value
    scale: Weight
    bias: Weight


@rule("Sqrt", "Pow")
def layer_normalization_from_moments(root: Node) -> Patch | None:
    """(x - mean(x)) / Sqrt(variance(x) + epsilon) * scale + bias = LayerNormalization(x, scale, bias)

    Over all the spatial axes, with a scale for each channel or with sizes that vary, it is InstanceNormalization.
    """
    if (squared := _squared_tensor(root)) is None:
        return None
    centring = squared.made_by("Sub")
    sources = [centring.input(), squared] if centring else [squared]
    return first_patch(partial(_replace_normalization, root, source, is_centred=True) for source in sources)


@rule("Sqrt", "Pow")
def rms_normalization_from_moments(root: Node) -> Patch | None:
    """x / Sqrt(mean(x^2) + epsilon) * scale = RMSNormalization(x, scale)"""
    if (squared := _squared_tensor(root)) is None:
        return None
    centring = squared.made_by("Sub")
    if centring and root.opset < 17 and centring.input(1).made_by(*STATISTICS):
        return None  # advice on the opset is for the LayerNormalization that this is a part of
    return _replace_normalization(root, squared, is_centred=False)


def _squared_tensor(root: Node) -> Value | None:
    """The tensor whose moment this node takes the root of."""
    if root.op == "Pow" and scalar(root.input(1), root.input().rank) not in (0.5, -0.5):
        return None
    node = root.input().producer
    for _ in range(8):
        if node is None or node.op not in READABLE:
            break
        if node.op in STATISTICS:
            return first_shared(node.input())
        node = variable_input(node).producer
    return None


def _replace_normalization(root: Node, source: Value, is_centred: bool) -> Patch | None:
    if is_centred and len(source.uses) <= _MOST_READERS and not any(each.op in STATISTICS for each in source.readers):
        return None
    f = Formulas(source)
    spread = f.of(root.input())
    axes, epsilon = f.axes, spread.constant
    centred = f.x - f.mean(f.x, axes) if is_centred else f.x
    variances = [f.mean(centred * centred, axes)]
    if is_centred and source.dtype != TensorProto.FLOAT16:  # there the squares overflow from 256 on
        by_moments = f.mean(f.x * f.x, axes) - f.mean(f.x, axes) * f.mean(f.x, axes)
        variances.append(f.apply("Relu", by_moments))  # unclamped, it can be negative, and the result NaN
    if not axes or epsilon < 0 or not any(f.equal(spread, variance + epsilon) for variance in variances):
        return None
    normalized = centred * f.apply("Sqrt", spread).inverse()
    norm = _Normalization(source, axes, epsilon, is_centred)

    def attempt(result: Value) -> Patch | None:
        affine = _as_affine(f, result, normalized)
        if affine is None:
            return None
        f.nodes(result)
        return _build(*_without_casts(norm, affine))

    return first_patch(partial(attempt, result) for result in reversed(possible_results(root)[1:]))


def _as_affine(f: Formulas, result: Value, core: Polynomial) -> _Affine | None:
    """Write `result` as `core * scale + bias`, where each of the two is a number or one other tensor."""
    formula = f.of(result)
    tensors = [cast("Value", atom.detail) for atom in f.atoms if atom.kind == "tensor"]
    terms = {tensor: f.apply("tensor", detail=tensor) for tensor in tensors}
    scale = next((each for each in tensors if formula.coefficient(core * terms[each])), formula.coefficient(core))
    bias = next((each for each in tensors if formula.coefficient(terms[each])), formula.constant)
    factor, offset = (terms[each] if isinstance(each, Value) else each for each in (scale, bias))
    return _Affine(result, scale, bias) if f.equal(formula, core * factor + offset) else None


def _affine_after(value: Value, shape: Shape, axes: Axes, has_bias: bool) -> _Affine:
    """The furthest value that only scales and shifts `value` along these axes; at the least, `value` itself."""
    best, f = _Affine(value, 1.0, 0.0), Formulas(value)
    while (reader := best.result.only_reader) and reader.op in ("Add", "Mul"):
        affine = _as_affine(f, reader.output, f.x)
        if affine is None or not _fits(affine, shape, axes) or (affine.bias and not has_bias):
            break
        best = affine
    return best


def _without_casts(norm: _Normalization, affine: _Affine) -> tuple[_Normalization, _Affine]:
    """The ops compute in float32 anyway, so Casts up from float16 and back are theirs to do."""
    up, down = norm.source.made_by("Cast"), affine.result.only_reader
    if not (up and down and down.op == "Cast" and (affine.scale, affine.bias) == (1.0, 0.0)):
        return norm, affine
    if (up.input().dtype, norm.source.dtype, down.output.dtype) != _HALF_ROUND_TRIP:
        return norm, affine
    after = _affine_after(down.output, known_shape(norm.source), norm.axes, norm.is_centred)
    return norm._replace(source=up.input()), after


def _fits(affine: _Affine, shape: Shape, axes: Axes) -> bool:
    """Whether scale and bias vary along no other axes, and can be had in just the shape of these."""
    spanned = tuple(dim if axis in axes else 1 for axis, dim in enumerate(shape, -len(shape)))
    shapes = [weight.shape for weight in (affine.scale, affine.bias) if isinstance(weight, Value)]
    return all(broadcasts_into(own, spanned) and math.prod(own or ()) == math.prod(spanned) for own in shapes)


def _weight(patch: Patch, weight: Weight, source: Value, sizes: tuple[int, ...]) -> Value:
    if not isinstance(weight, Value):
        if math.prod(sizes) > _MOST_SPELT_OUT:
            return patch.op("Expand", patch.constant(weight, source.dtype), np.array(sizes, np.int64))
        return patch.constant(np.full(sizes, weight), source.dtype)
    if weight.shape == sizes:
        return weight
    return patch.constant(weight.const.reshaped(sizes)) if weight.const else patch.op("Reshape", weight, shape=sizes)


def _build(norm: _Normalization, affine: _Affine) -> Patch | None:
    source, axes, shape = norm.source, norm.axes, known_shape(norm.source)
    sizes = tuple(dim for axis in axes if isinstance(dim := shape[axis], int))
    is_static = len(sizes) == len(axes)
    is_spatial = norm.is_centred and axes == tuple(range(2 - len(shape), 0)) and isinstance(shape[1], int)
    patch = Patch(producer_of(affine.result))
    fits_layer = is_static and _fits(affine, shape, axes)
    if is_spatial and (len(axes) > 1 or not fits_layer) and _fits(affine, shape, (1 - len(shape),)):
        is_filled = are_positive(patch.graph, [shape[axis] for axis in axes])
        require(is_filled, "InstanceNormalization crashes if its axes are empty", flag="--input-shape")
        require_op("InstanceNormalization", source)
        weights = [_weight(patch, each, source, (cast("int", shape[1]),)) for each in (affine.scale, affine.bias)]
        return patch.replace(affine.result, patch.op("InstanceNormalization", source, *weights, epsilon=norm.epsilon))
    require(is_static, "the size of the axes that it normalizes is dynamic", flag="--input-shape")
    if not fits_layer or (affine.bias and not norm.is_centred):
        return None
    require(all(sizes), "the axes that it normalizes are empty")
    op = "LayerNormalization" if norm.is_centred else "RMSNormalization"
    require_op(op, source)
    weights = [_weight(patch, each, source, sizes) for each in (affine.scale, affine.bias)[: 1 + bool(affine.bias)]]
    # The ops work on the last axes, so others are moved there and back.
    order = sorted(range(len(shape)), key=lambda axis: axis - len(shape) in axes)
    value = patch.op(op, transpose(patch, source, order), *weights, axis=-len(axes), epsilon=norm.epsilon)
    return patch.replace(affine.result, transpose(patch, value, inverse(order)))
