"""Removing nodes whose result is one of their inputs."""

import math

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import constant_array, operand
from optimizer.graph.tensor import numpy_dtype
from optimizer.graph.windows import Window, windows_of
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import axis_of, pads_of, permutation, ranges_of, reduced_axes
from optimizer.ops.traits import RESHAPES, is_training
from optimizer.rewrite import Context, Pass, Patch, require, rule
from optimizer.rewrite.patch import replace_with_copy

from .facts import broadcasts_into, has_constant_operands, is_stored, uniform_value
from .pieces import piece_of
from .ranges import range_of

_NEUTRAL = {
    "Add": 0,
    "And": 1,
    "Div": 1,
    "Max": -math.inf,
    "Min": math.inf,
    "Mul": 1,
    "Or": 0,
    "Pow": 1,
    "Sub": 0,
    "Xor": 0,
}
_NEUTRAL_ON_THE_RIGHT_ONLY = ("Div", "Pow", "Sub")
_SHIFTING_RESIZE_MODES = ("tf_crop_and_resize", "tf_half_pixel_for_nn")


def _bypass(node: Node, source: Value | None = None) -> Patch:
    return Patch(node).replace(node.output, source or node.input(0))


def _keeps_shape(node: Node) -> bool:
    return node.output.shape is not None and node.output.shape == node.input(0).shape


@rule("Identity")
def remove_identity(node: Node) -> Patch | None:
    """Identity(x) = x."""
    return _bypass(node)


@rule("Dropout")
def remove_dropout(node: Node) -> Patch | None:
    """Dropout(x) = x outside training."""
    require(not is_training(node), "it may be in training mode")
    require(not any(mask.uses for mask in node.outputs[1:]), "its mask is used")
    return _bypass(node)


@rule("Cast", "CastLike")
def remove_no_op_cast(node: Node) -> Patch | None:
    """Cast(x, type of x) = x."""
    dtype = node.input(0).dtype
    wanted = node.attr("to") if node.op == "Cast" else node.input(1).dtype
    # A saturating cast turns this type's infinities into finite numbers.
    return _bypass(node) if dtype and dtype == wanted and dtype != TensorProto.FLOAT8E5M2 else None


@rule(*RESHAPES, "Expand", "Tile")
def remove_no_op_reshape(node: Node) -> Patch | None:
    """Reshape(x, shape of x) = x, and so for Flatten, Squeeze, Unsqueeze, Expand and Tile."""
    if node.op == "Tile" and uniform_value(node.input(1)) == 1:
        return _bypass(node)
    is_vector = node.op == "Reshape" and node.input(0).rank == node.output.rank == 1
    return _bypass(node) if is_vector or _keeps_shape(node) else None


@rule("Transpose")
def remove_no_op_transpose(node: Node) -> Patch | None:
    """Transpose(x) = x if it moves no axis, or only swaps axes of size 1."""
    shape = node.input(0).shape
    moved = [axis for position, axis in enumerate(permutation(node)) if axis != position]
    return _bypass(node) if all(shape and shape[axis] == 1 for axis in moved) else None


@rule("Pad")
def remove_no_op_pad(node: Node) -> Patch | None:
    """Pad(x, 0) = x."""
    if node.opset >= 11 and not is_stored(node.input(1)):
        return None
    return None if any(map(any, pads_of(node))) else _bypass(node)


@rule("Slice", "Gather")
def remove_no_op_slice(node: Node) -> Patch | None:
    """x[:] = x."""
    if node.op == "Gather":
        return _bypass(node) if _keeps_shape(node) and piece_of(node) else None
    if has_constant_operands(node) and not ranges_of(node):
        return _bypass(node)
    return _bypass(node) if _keeps_shape(node) and min(operand(node, "steps", ()), default=1) > 0 else None


@rule("Concat", "Max", "Mean", "Min", "Split", "Sum")
def remove_single_operand(node: Node) -> Patch | None:
    """Concat(x) = x, and so for Sum, Mean, Min, Max, and a Split into one part."""
    return _bypass(node) if len(node.outputs if node.op == "Split" else node.inputs) == 1 else None


@rule("Concat")
def remove_empty_operands(node: Node) -> Patch | None:
    """Concat(x, empty) = Concat(x)."""
    if not any(value and value.shape and 0 in value.shape for value in node.inputs):
        return None
    axis = axis_of(node)
    kept = [value for value in node.inputs if not (value and value.shape and value.shape[axis : axis + 1] == (0,))]
    if not kept or len(kept) == len(node.inputs):
        return None
    return replace_with_copy(node, kept)


@rule(*_NEUTRAL)
def remove_neutral_operand(node: Node) -> Patch | None:
    """x + 0 = x - 0 = x * 1 = x / 1 = x ** 1 = x, and so for And, Or, Xor, Min and Max."""
    if len(node.inputs) != 2 or node.opset < 7:
        return None
    for index in (1,) if node.op in _NEUTRAL_ON_THE_RIGHT_ONLY else (1, 0):
        neutral, source = node.input(index), node.input(1 - index)
        if uniform_value(neutral) == _NEUTRAL[node.op]:
            require(broadcasts_into(neutral.shape, source.shape), "its constant may widen the other operand")
            if node.op in ("Add", "Sub") and not _keeps_negative_zero(node, neutral):
                require_zero_sign_unread(node.output)
            return _bypass(node, source)
    return None


def _keeps_negative_zero(node: Node, zero: Value) -> bool:
    """-0 + 0 is +0, but -0 - 0 and -0 + -0 are -0."""
    return zero.const is not None and bool((np.signbit(zero.const.array()) == (node.op == "Add")).all())


@rule("Abs", "And", "Ceil", "Floor", "Max", "Min", "Or", "Relu", "Round", "Sign")
def remove_repetition(node: Node) -> Patch | None:
    """f(f(x)) = f(x) for Relu, Abs, Sign and rounding; f(x, x) = x for And, Or, Min and Max."""
    source = node.input(0)
    if node.op in ("And", "Max", "Min", "Or"):
        return _bypass(node) if all(value is source for value in node.inputs) else None
    return _bypass(node) if source.made_by(node.op) else None


@rule("Neg", "Not")
def remove_double_negation(node: Node) -> Patch | None:
    """Not(Not(x)) = Neg(Neg(x)) = x."""
    inner = node.input(0).made_by(node.op)
    return _bypass(node, inner.input(0)) if inner else None


@rule("Where")
def remove_decided_where(node: Node) -> Patch | None:
    """Where(true, x, y) = Where(false, y, x) = Where(c, x, x) = x."""
    condition = uniform_value(node.input(0))
    if condition is None and node.input(1) is not node.input(2):
        return None
    chosen = node.input(1 if condition else 2)
    fits = all(value is chosen or (value and broadcasts_into(value.shape, chosen.shape)) for value in node.inputs)
    require(fits, "its other inputs may widen the chosen one")
    require_zero_sign_unread(node.output)
    return _bypass(node, chosen)


@rule("Clip")
def remove_no_op_clip(node: Node) -> Patch | None:
    """Clip(x, lowest, highest) = x. An absent bound is finite, so for floats both must be infinite."""
    dtype = node.input(0).dtype
    if not dtype or not has_constant_operands(node):
        return None
    bounds = operand(node, "min"), operand(node, "max")
    if numpy_dtype(dtype).kind not in "iu":
        return _bypass(node) if bounds == (-math.inf, math.inf) else None
    limits = np.iinfo(numpy_dtype(dtype))
    return _bypass(node) if bounds[0] in (None, limits.min) and bounds[1] in (None, limits.max) else None


@rule("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def remove_no_op_reduction(node: Node) -> Patch | None:
    """A sum, mean, product, minimum or maximum over axes of size 1, which it keeps, or over no axes, is x."""
    shape = node.input(0).shape
    if shape is None or not has_constant_operands(node):
        return None
    if not all(shape[axis] == 1 and node.attr("keepdims") for axis in reduced_axes(node)):
        return None
    require_zero_sign_unread(node.output)
    return _bypass(node)


@rule("Resize", "Upsample")
def remove_no_op_resize(node: Node) -> Patch | None:
    """Resize(x, scales=1) = Resize(x, sizes=shape of x) = x."""
    if node.op == "Upsample" and node.opset < 9:
        is_unit = set(node.attr("scales", ())) == {1}
    elif (scales := node.optional_input(1 if node.opset < 11 else 2)) and scales.shape != (0,):
        is_unit = is_stored(scales) and bool((constant_array(scales) == 1).all())
    else:
        is_unit = _keeps_shape(node) and node.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_unit:
        return None
    require(node.attr("coordinate_transformation_mode") not in _SHIFTING_RESIZE_MODES, "it shifts or crops its input")
    return _bypass(node)


@rule("AveragePool", "MaxPool")
def remove_no_op_pool(node: Node, context: Context[None]) -> Patch | None:
    """A pool whose window is one element, with no stride or padding, is x."""
    if set(node.attr("kernel_shape", ())) != {1} or any(indices.uses for indices in node.outputs[1:]):
        return None
    if not all(window._replace(dilation=1, ceil_mode=False) == Window(1) for window in windows_of(node)):
        return None
    is_plain = node.op == "AveragePool" or range_of(node.input(), context).peak < math.inf
    require(is_plain, "onnxruntime's MaxPool may turn NaN and -inf into the lowest number")
    require_zero_sign_unread(node.output)
    return _bypass(node)


REMOVE_NO_OPS = Pass(
    name="remove-no-ops",
    summary="Remove nodes whose result is one of their inputs.",
    rules=[
        remove_identity,
        remove_dropout,
        remove_no_op_cast,
        remove_no_op_reshape,
        remove_no_op_transpose,
        remove_no_op_pad,
        remove_no_op_slice,
        remove_single_operand,
        remove_empty_operands,
        remove_neutral_operand,
        remove_repetition,
        remove_double_negation,
        remove_decided_where,
        remove_no_op_clip,
        remove_no_op_reduction,
        remove_no_op_resize,
        remove_no_op_pool,
    ],
    helps="On almost every export: tracers record each cast, view and slice, whether or not it does anything.",
    example=("y = Relu(Mul(Dropout(x), 1))", "y = Relu(x)"),
)
