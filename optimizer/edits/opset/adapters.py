"""The revisions of what ops compute, which their schemas do not show or which need a node to change."""

import math

import numpy as np
from onnx import TensorProto

from optimizer.edits.opset.draft import Draft, adapts
from optimizer.edits.opset.indexing import move_attributes
from optimizer.graph import Refusal, require
from optimizer.graph.operands import constant_tensor
from optimizer.graph.schemas import attribute_defaults
from optimizer.graph.tensor import dtype_name, numpy_dtype

_SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}
_NEW_SETTINGS = {
    18: {"reduction": ["max", "min"]},
    19: {"coordinate_transformation_mode": ["half_pixel_symmetric"], "mode": ["wrap"]},
    29: {"reduction": ["mean"]},
}


@adapts(v10="Upsample", v11="Scatter")
def successor(draft: Draft) -> None:
    if draft.rises:
        draft.op = _SUCCESSORS[draft.op]


@adapts(v6="Selu", v11="Clip", v13="MeanVarianceNormalization")
def explicit_defaults(draft: Draft) -> None:
    """Those of Selu and Clip changed. onnx's checker rejects a MeanVarianceNormalization of opset 13 without axes."""
    for name in attribute_defaults(draft.op, draft.opset):
        draft.set(name, draft.attr(name))


@adapts(v18="ScatterElements ScatterND", v19="Pad Resize", v29="ScatterElements ScatterND")
def new_settings(draft: Draft) -> None:
    if not draft.rises:
        for name, settings in _NEW_SETTINGS[draft.opset].items():
            require(draft.attr(name) not in settings, f"its {name} {draft.attr(name)} needs opset {draft.opset}")


@adapts(v13="Hardmax LogSoftmax Softmax")
def softmax_axes(draft: Draft) -> None:
    """Before opset 13 these ops work on all axes from `axis` on, taken together."""
    axis, shape = draft.attr("axis"), draft.node.input().shape
    if axis == -1 or (shape is not None and all(dim == 1 for dim in shape[axis:][1:])):
        draft.set("axis", axis % len(shape) if shape else axis)
        return
    require(draft.rises, "before opset 13 it cannot work on a single axis other than the last")
    source = draft.inputs[0]
    draft.set("axis", -1)
    merged = [dim for dim in shape[axis:] if isinstance(dim, int) and dim] if shape else []
    if shape and len(merged) == len(shape[axis:]):  # this form also takes an empty tensor without `allowzero`
        kept = [0] * (len(shape) - len(merged))
        draft.inputs[0] = draft.before("Reshape", source, draft.constant([*kept, math.prod(merged)]))
        draft.after("Reshape", draft.constant([*kept, *merged]))
    else:
        draft.inputs[0] = draft.before("Flatten", source, axis=axis)
        sizes = draft.before("Shape", source)
        draft.after("Reshape", sizes, allowzero=1 if draft.target >= 14 else None)
        if draft.target < 14:  # a size of 0 copies the operand's, so the operand gets zeros in the same places first
            draft.after("Expand", draft.before("Min", sizes, draft.constant(1)))
            draft.after("Reshape", draft.constant([-1]))


@adapts(v11="Clip", v12="Clip")
def absent_clip_bounds(draft: Draft) -> None:
    """They are the limits of float32 before opset 11, and at 11 for float16, which onnxruntime clips as float32."""
    if not draft.rises and ((dtype := draft.dtype()) == np.float16 or (dtype == np.float64 and draft.opset == 11)):
        for index, limit in ((1, np.finfo(dtype).min), (2, np.finfo(dtype).max)):
            draft.set_input(index, draft.input(index) or draft.constant(limit, dtype))


@adapts(v11="Clip")
def clip_bounds(draft: Draft) -> None:
    """The bounds became inputs. As attributes they default to the limits of float32, whatever the data's type."""
    move_attributes(draft)
    if {"min", "max"} <= set(draft.attributes) and draft.attr("min") > draft.attr("max"):
        draft.set("min", draft.attr("max"))  # the upper bound wins, but only later kernels accept such bounds


@adapts(v10="Dropout", v12="Dropout")
def dropout_mask(draft: Draft) -> None:
    """The mask changed its type in opset 10, and what it holds outside training was settled in opset 12."""
    is_unused = not any(value.uses for value in draft.node.outputs[1:])
    require(is_unused, f"its mask is used, and that changed in opset {max(draft.opset, draft.next_opset)}")
    del draft.outputs[1:]


@adapts(v12="Dropout")
def dropout_mode(draft: Draft) -> None:
    """Outside training, the ratio and the seed have no effect."""
    if draft.rises:
        move_attributes(draft)
        return
    require(not (draft.input(2) and draft.array(2).any()), "before opset 12 it has no training mode")
    ratio = draft.known_array(1)
    draft.set("ratio", None if ratio is None else ratio.item())
    draft.set("seed", None)
    del draft.inputs[1:]


@adapts(v9="BatchNormalization")
def statistics_of_channels(draft: Draft) -> None:
    require(not draft.rises or draft.attr("spatial"), "from opset 9 on it has no statistics for each position")
    require(draft.rises or draft.node.input().rank != 1, "before opset 9 it needs an axis of channels")
    draft.set("spatial", None)


@adapts(v14="BatchNormalization")
def training_outputs(draft: Draft) -> None:
    require(not any(draft.outputs[1:]), "it is in training mode, whose outputs changed in opset 14")
    del draft.outputs[1:]


@adapts(v21="GroupNormalization")
def scale_of_channels(draft: Draft) -> None:
    """Before opset 21, scale and bias hold a number for each group; from then on, one for each channel."""
    require(draft.rises, "before opset 21 it has no scale for each channel")
    groups, channels = draft.attr("num_groups"), draft.shape()[1]
    if not isinstance(channels, int):
        raise Refusal("its number of channels is not known")
    group_of_channel = draft.constant(np.arange(groups).repeat(channels // groups))
    for index in (1, 2):
        draft.inputs[index] = draft.before("Gather", draft.inputs[index], group_of_channel)
    if draft.dtype() == np.float64:  # the default would round it to float32
        draft.set("stash_type", TensorProto.DOUBLE)


@adapts(v29="MeanVarianceNormalization")
def stable_variance(draft: Draft) -> None:
    require(draft.rises, "before opset 29 it computes the variance in a way that can give NaN")


@adapts(v8="Max Mean Min Sum")
def equal_shapes(draft: Draft) -> None:
    shapes = {value.shape for value in draft.node.inputs if value}
    if not draft.rises and len(set(draft.inputs)) > 1 and (len(shapes) > 1 or None in shapes):
        raise Refusal("before opset 8 it does not broadcast, and its inputs are not known to have one shape")


@adapts(v11="If")
def equal_branches(draft: Draft) -> None:
    for a, b in zip(*(branch.outputs for branch in draft.node.subgraphs), strict=False):
        if not draft.rises and (a.shape is None or a.shape != b.shape):
            raise Refusal(f"before opset 11 its branches must give one shape, and '{a.name}' and '{b.name}' may not")


@adapts(v11="Gemm")
def required_addend(draft: Draft) -> None:
    if not draft.rises and not draft.input(2):
        draft.set_input(2, draft.constant([0], draft.dtype()))
        draft.set("beta", None)


@adapts(v29="Gemm")
def matrices_only(draft: Draft) -> None:
    require(draft.rises or len(draft.shape()) == 2, "before opset 29 it multiplies only matrices")


@adapts(v12="Constant")
def constant_as_tensor(draft: Draft) -> None:
    if not draft.rises and not {"value", "sparse_value"} & set(draft.attributes):
        draft.attributes.clear()
        draft.set("value", constant_tensor(draft.node.output))


@adapts(v28="Mod")
def sign_of_the_divisor(draft: Draft) -> None:
    if not draft.rises and not draft.attr("fmod") and draft.dtype().kind not in "iu":
        raise Refusal("before opset 28 only integers can take the sign of the divisor")


@adapts(v29="HammingWindow")
def hamming_coefficients(draft: Draft) -> None:
    """They became attributes, whose defaults are rounded to two digits."""
    for name, exact in (("alpha", 25 / 46), ("beta", 21 / 46)):
        if not draft.rises and draft.attr(name) != np.float32(exact):
            raise Refusal(f"before opset 29 its {name} is always {exact:.7f}")
        draft.set(name, exact if draft.rises else None)


@adapts(v19="Cast CastLike QuantizeLinear", v24="Cast CastLike")
def float8_settings(draft: Draft) -> None:
    """Each applies only to float8 types that came with it."""
    if not draft.rises:
        draft.set("saturate" if draft.opset == 19 else "round_mode", None)


@adapts(v24="Cast CastLike")
def saturated_infinity(draft: Draft) -> None:
    to = draft.node.output.dtype
    is_affected = to in (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ) and draft.attr("saturate") != 0
    if is_affected and draft.dtype().kind not in "biu" and draft.node.input().dtype != to:
        content = draft.known_array(0)
        if content is None or draft.dtype().kind == "O" or np.isinf(content.astype(np.float64)).any():
            raise Refusal(
                f"infinity becomes NaN in {dtype_name(to)} before opset 24, and the largest number from then on"
            )


@adapts(v13="DequantizeLinear QuantizeLinear")
def one_scale(draft: Draft) -> None:
    """A scale for each slice along an axis came with opset 13."""
    if draft.rises:
        return
    draft.set("axis", None)
    for index in (1, 2):
        value = draft.values.get(draft.input(index))
        if value and value.shape not in ((), (1,)):
            raise Refusal(f"before opset 13 it has one scale for the whole tensor, and '{value.name}' is no scalar")
        array = draft.known_array(index)
        if array is not None and array.ndim:
            draft.inputs[index] = draft.constant(array.reshape(()), array.dtype)
        elif value and value.shape:
            draft.inputs[index] = draft.before("Reshape", value.name, draft.constant([]))


@adapts(v21="QuantizeLinear")
def quantized_type(draft: Draft) -> None:
    """Before opset 21, only the zero point says which type the result has."""
    to = draft.attr("output_dtype")
    if not draft.rises and not draft.attr("block_size"):
        if to and to != TensorProto.UINT8 and not draft.input(2):
            if (shape := draft.node.input(1).static_shape) is None:
                raise Refusal("it needs a zero point there, and the shape of its scale is not known")
            draft.set_input(2, draft.constant(np.zeros(shape), numpy_dtype(to)))
        draft.set("output_dtype", None)


@adapts(v23="DequantizeLinear")
def type_of_the_scale(draft: Draft) -> None:
    if not draft.rises and draft.attr("output_dtype") == draft.node.input(1).dtype:
        draft.set("output_dtype", None)


@adapts(v23="QuantizeLinear")
def precision_of_the_division(draft: Draft) -> None:
    """From opset 23 on it is the scale's, unless the node names one. Before, onnxruntime divides in float32."""
    scale = draft.node.input(1).dtype or draft.node.input().dtype
    is_narrow = scale in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    if draft.rises:
        draft.set("precision", TensorProto.FLOAT if is_narrow else None)
    elif draft.attr("precision") == (TensorProto.FLOAT if is_narrow else scale):
        draft.set("precision", None)
    else:
        require(not is_narrow, "before opset 23 it divides in float32, which gives other levels")


@adapts(v24="Attention")
def short_mask(draft: Draft) -> None:
    """From opset 24 on, a mask that is shorter than the keys hides the rest. Before, one of length 1 is broadcast."""
    mask, keys, past = draft.node.optional_input(3), draft.node.input(1), draft.node.optional_input(4)
    if mask is None:
        return
    length = mask.shape[-1] if mask.shape else None
    parts = [value.shape[-2] if value.shape else None for value in (keys, past) if value]
    if None not in parts and length == sum(part for part in parts if part is not None):
        return
    if draft.rises and length != 1:
        return
    total = draft.before("Shape", keys.name, start=-2, end=-1)
    if past:
        total = draft.before("Add", total, draft.before("Shape", past.name, start=-2, end=-1))
    if draft.rises:
        draft.inputs[3] = draft.before("Expand", mask.name, total)
        return
    dtype = draft.dtype(3)
    require(dtype.kind not in "iu", "its mask of integers may be shorter than its keys, which needs opset 24")
    missing = draft.before("Sub", total, draft.before("Shape", mask.name, start=-1))
    pads = draft.before("Concat", draft.constant([0]), missing, axis=0)
    hidden = draft.constant(False if dtype.kind == "b" else -np.inf, dtype)
    draft.inputs[3] = draft.before("Pad", mask.name, pads, hidden, draft.constant([-1]))
