"""Taking a part that starts off an aligned address with a matrix of zeros and ones."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Value
from optimizer.graph.operands import known_shape
from optimizer.graph.tensor import byte_size, numpy_dtype
from optimizer.ops.analyses.signed_zeros import require_zero_sign_unread
from optimizer.ops.arguments import AxisSlice, axis_of, axis_slices, split_sizes
from optimizer.rewrite import Context, Pass, Patch, Refusal, Size, option, require, rule
from optimizer.units import format_size

from .layers import aligned_elements, is_signal, starts_aligned

_INPUT_MULTIPLE = 8
"""An affine layer reads its input in groups of so many elements."""


@dataclass(frozen=True)
class Options:
    max_size: Size = option(Size(64 * 2**20), "The size of the largest matrix that may be added.", minimum=1)


@rule("Slice")
def align_slice(node: Node, context: Context[Options]) -> Patch | None:
    """x[o : o + n] = x[an aligned window around it] @ a matrix that selects those n elements."""
    x = node.input(0)
    if not is_signal(x):
        return None
    shape = known_shape(x)
    parts = axis_slices(node)
    part = next((part for part in parts if not starts_aligned(part, shape, context.target)), None)
    if part is None:
        return None
    patch = Patch(node)
    result = _filtered(patch, x, part, context)
    return patch.replace(node.output, _sliced(patch, result, [other for other in parts if other is not part]))


@rule("Split")
def align_split(node: Node, context: Context[Options]) -> Patch | None:
    """split(x) = (x[0:a], x[a:b], ...), each taken through an aligning filter if it starts off a boundary."""
    x = node.input(0)
    if not is_signal(x):
        return None
    shape = known_shape(x)
    axis = axis_of(node)
    bounds = [0, *accumulate(split_sizes(node, shape[axis]))]
    parts = [AxisSlice(axis, start, end, 1) for start, end in pairwise(bounds)]
    aligned = [starts_aligned(part, shape, context.target) for part in parts]
    if all(aligned):
        return None
    patch = Patch(node)
    for output, part, is_aligned in zip(node.outputs, parts, aligned, strict=True):
        if output.uses:
            patch.replace(output, _sliced(patch, x, [part]) if is_aligned else _filtered(patch, x, part, context))
    return patch


def _sliced(patch: Patch, x: Value, parts: list[AxisSlice]) -> Value:
    if not parts:
        return x
    require(all(isinstance(bound, int) for part in parts for bound in part), "its bounds are dynamic")
    axes, starts, ends, steps = zip(*parts, strict=True)
    return patch.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


def _filtered(patch: Patch, x: Value, part: AxisSlice, context: Context[Options]) -> Value:
    """The part, selected on the last axis after the axes from the part's on are merged into that."""
    require(x.dtype != TensorProto.BFLOAT16, "MatMul has no bfloat16 kernel")
    require_zero_sign_unread(x)
    shape = known_shape(x)
    outer, (size, *inner) = shape[: part.axis], shape[part.axis :]
    stride = math.prod(inner)
    if not (isinstance(size, int) and isinstance(stride, int)) or (indices := part.indices(size)) is None:
        raise Refusal("where its result starts depends on a dynamic size", flag="--input-shape")
    first, last = sorted((indices[0], indices[-1]))
    offset, length, count = first * stride, (last - first + 1) * stride, len(indices) * stride
    start = offset - offset % aligned_elements(context.target)
    stop = min(offset + length + -length % _INPUT_MULTIPLE, size * stride)
    needed = byte_size(x.dtype, (stop - start) * count)
    advice = f"pass insert-aligning-filter:max-size={needed}"
    require(needed <= context.options.max_size, f"its filter would take {format_size(needed)}; {advice}")
    rows = np.add.outer(np.multiply(indices, stride), np.arange(stride)).ravel() - start
    key = "selection", x.dtype, stop - start, rows.tobytes()
    matrix = patch.derived(key, lambda: np.equal.outer(np.arange(stop - start), rows).astype(numpy_dtype(x.dtype)))
    window = patch.reshape(x, [*outer, size * stride])
    if (start, stop) != (0, size * stride):
        window = _sliced(patch, window, [AxisSlice(part.axis, start, stop, 1)])
    selected = patch.mark(patch.op("MatMul", window, matrix), "aligning filter")
    context.notes.append("aligning filters need finite data, like the GNA's integers: an Inf or NaN spreads in them")
    return patch.reshape(selected, [*outer, len(indices), *inner])


INSERT_ALIGNING_FILTER = Pass(
    name="insert-aligning-filter",
    summary="Take a Split or Slice result that starts off a 64-byte boundary with an aligned Slice and a 0/1 matrix.",
    rules=[align_slice, align_split],
    options=Options,
    origin="OpenVINO GNA, insertAligningFilterLayer",
    helps="On the GNA, whose layers read from aligned addresses only.",
    differences=(
        "Takes any axis and step, and keeps the window within the input. "
        "An Inf or NaN in the window spreads over the result; the device's integer data has neither."
    ),
    example=("y = x[:, 40:50]", "y = MatMul(x[:, 32:56], a 24x10 matrix of 0 and 1)"),
    lowering=True,
)
