"""numpy versions of the ops whose results are exact or correctly rounded, so that folding them needs no onnxruntime."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Node, Refusal, Tensor, require
from optimizer.graph.operands import fixed_shape
from optimizer.graph.tensor import FLOATS, numpy_dtype
from optimizer.ops.analyses.rounding import rounding_step_after
from optimizer.ops.arguments import permutation, reduced_axes, sliced
from optimizer.ops.elements import EXACT_ARITHMETIC, INTEGERS
from optimizer.ops.traits import MEASURES, RESHAPES

Kernel = Callable[..., Any]
"""Takes the node and its inputs as arrays, and returns an array or a list of them."""

NATIVE_DTYPES = INTEGERS | {TensorProto.BOOL, *FLOATS}
"""The types that numpy itself has."""

VIEWS = RESHAPES | {"Identity"}


def _split(node: Node, data: Array, *_: Array | None) -> list[Array]:
    axis = node.attr("axis")
    sizes = [fixed_shape(part)[axis] for part in node.outputs]
    require(sum(sizes) == data.shape[axis], "its sizes do not add up to the input's")
    return np.split(data, np.cumsum(sizes[:-1], dtype=np.int64), axis)


def _constant_of_shape(node: Node, shape: Array) -> Array:
    fill = node.attr("value")
    return np.full(shape.tolist(), np.float32(0) if fill is None else fill.array().reshape(()))


def _trilu(node: Node, data: Array, diagonal: Array | None = None) -> Array:
    reach = sum(data.shape[-2:])
    offset = 0 if diagonal is None else min(max(diagonal.item(), -reach), reach)
    return np.triu(data, offset) if node.attr("upper") else np.tril(data, offset)


def _cast(node: Node, data: Array, *_: Array) -> Array:
    target = numpy_dtype(node.output.dtype)
    if data.dtype.kind == "f" and target.kind in "iu" and data.size:
        limits = np.iinfo(target)
        fits = limits.min - 1 < float(data.min()) and float(data.max()) < limits.max + 1
        require(fits, f"the cast of a value outside the range of {target.name} is undefined")
    return data.astype(target)


def _check_integer_division(dividend: Array, divisor: Array) -> None:
    require(divisor.all(), "it divides an integer by zero")
    if dividend.dtype.kind == "i":
        overflows = (dividend == np.iinfo(dividend.dtype).min) & (divisor == -1)
        require(not overflows.any(), "the integer division overflows")


def _div(node: Node, dividend: Array, divisor: Array) -> Any:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    _check_integer_division(dividend, divisor)
    return (dividend - np.fmod(dividend, divisor)) // divisor  # rounds toward zero


def _mod(node: Node, dividend: Array, divisor: Array) -> Any:
    _check_integer_division(dividend, divisor)
    return np.fmod(dividend, divisor) if node.attr("fmod") else np.mod(dividend, divisor)


def _range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    if start.dtype.kind != "f":
        return np.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype)
    steps = np.full(fixed_shape(node.output), delta.item(), start.dtype)
    steps[:1] = start
    return np.cumsum(steps, dtype=start.dtype)  # onnxruntime adds step by step, so rounding errors add up


def _integer_reduction(node: Node, data: Array, *_: Array | None) -> Array:
    function = np.prod if node.op == "ReduceProd" else np.sum
    exact = function(data.astype(object), axis=tuple(reduced_axes(node)), keepdims=bool(node.attr("keepdims")))
    require(np.all(abs(exact) <= min(np.iinfo(data.dtype).max, 2**53)), "runtimes differ on results this large")
    return np.asarray(exact, data.dtype)


_MOVES: dict[str, Kernel] = {
    "Concat": lambda node, *parts: np.concatenate(parts, node.attr("axis")),
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda node, data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, shape.tolist())),
    "Gather": lambda node, data, indices: np.take(data, indices, node.attr("axis")),
    "Slice": lambda node, data, *_: sliced(node, data),
    "Split": _split,
    "Tile": lambda node, data, repeats: np.tile(data, repeats.tolist()),
    "Transpose": lambda node, data: data.transpose(permutation(node)),
    "Trilu": _trilu,
}
"""These take any type."""

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **EXACT_ARITHMETIC,
    "Abs": np.abs,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Where": np.where,
    "Xor": np.logical_xor,
}

_ARITHMETIC: dict[str, Kernel] = {
    **dict.fromkeys(_ELEMENTWISE, lambda node, *arrays: _ELEMENTWISE[node.op](*arrays)),
    "Cast": _cast,
    "CastLike": _cast,
    "Div": _div,
    "Max": lambda node, *arrays: reduce(np.maximum, arrays),
    "Min": lambda node, *arrays: reduce(np.minimum, arrays),
    "Range": _range,
}

_ROUNDING = ("Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub")
_TRANSCENDENTAL = {"Cos": np.cos, "Exp": np.exp, "Sin": np.sin}


def _find_kernel(node: Node) -> Kernel | None:
    if node.op in _MOVES:
        return _MOVES[node.op]
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
    if node.opset < 7 or not dtypes <= NATIVE_DTYPES:  # older opsets broadcast in their own way
        return None
    if dtypes <= INTEGERS and node.op == "Mod":
        return _mod
    if dtypes <= INTEGERS and node.op in ("ReduceProd", "ReduceSum") and 0 < (node.input().nbytes or 0) <= 512:
        return _integer_reduction
    if node.op == "NonZero" and node.input().rank:  # runtimes differ on a scalar
        return lambda node, data: np.argwhere(data).T.astype(np.int64)
    if node.op == "Range" and node.output.dtype == TensorProto.FLOAT16:
        return None
    # Before a step only onnxruntime's own last digit will do, and it keeps chains of float16 in float32.
    if node.op in _TRANSCENDENTAL and dtypes == {TensorProto.FLOAT} and not rounding_step_after(node.output):
        return lambda node, data: _TRANSCENDENTAL[node.op](data, dtype=np.float64).astype(np.float32)
    if node.op in _ROUNDING and TensorProto.FLOAT16 in dtypes and rounding_step_after(node.output):
        return None
    return _ARITHMETIC.get(node.op)


def has_kernel(node: Node) -> bool:
    return not node.unfamiliar and (node.op in VIEWS or node.op in MEASURES or _find_kernel(node) is not None)


def run_kernel(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """The results of a node that has a kernel. Refuses where the op would fail or its result is undefined."""
    first = inputs[0]
    assert first is not None
    if node.op in VIEWS:
        shape = fixed_shape(node.output)
        require(np.prod(shape, dtype=object) == first.size, "the new shape has another number of elements")
        return [first.reshaped(shape)]
    if node.op in MEASURES:
        sizes = first.size if node.op == "Size" else first.shape[node.attr("start") : node.attr("end")]
        return [Tensor.from_array(np.array(sizes, np.int64))]
    kernel = _find_kernel(node)
    assert kernel is not None
    try:
        with np.errstate(all="ignore"):
            results = kernel(node, *(None if tensor is None else tensor.array() for tensor in inputs))
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Refusal(f"it fails on its constant inputs: {error}") from None
    # A copy, since a view would keep all of a large input in memory.
    arrays = results if isinstance(results, list) else [results]
    return [
        Tensor.from_array(np.array(array, order="C", copy=None if array.base is None else True)) for array in arrays
    ]
