"""Reading the elements of small tensors: integers as dimensions, and floats where shapes and constants settle them."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from onnx import TensorProto

from optimizer.graph import Node, Refusal, Value, require
from optimizer.graph.dims import Dim, unknown
from optimizer.graph.operands import MOVED_ATTRIBUTES, constant_tensor
from optimizer.graph.tensor import WIDE_FLOATS, Array, numpy_dtype
from optimizer.ops.traits import RESHAPES

MAX_ELEMENTS = 64
"""The size up to which a computed tensor's elements are followed."""
MAX_CONSTANT_ELEMENTS = 2**16

INTEGER_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.BOOL: (0, 1),
    **{getattr(TensorProto, f"INT{bits}"): (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{getattr(TensorProto, f"UINT{bits}"): (0, 2**bits - 1) for bits in (8, 16, 32, 64)},
}
INTEGERS = frozenset(INTEGER_RANGES) - {TensorProto.BOOL}

EXACT_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "Identity": np.asarray,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
"""The ops that round alike everywhere."""
_MAX_FLOAT_STEPS = 40


def elements(value: Value | None) -> tuple[Dim, ...] | None:
    """The flattened elements of an integer or boolean tensor, if it is constant or computed from shapes."""
    if value is None:
        return None
    if value.const is None:
        return value.data
    if value.dtype not in INTEGER_RANGES or value.const.size > MAX_CONSTANT_ELEMENTS:
        return None
    items = value.const.array().ravel().tolist()
    return tuple(map(int, items) if value.dtype == TensorProto.BOOL else items)


def small_size(value: Value) -> int | None:
    """The number of elements, if they are integers and few enough to follow."""
    shape = value.static_shape if value.dtype in INTEGER_RANGES else None
    return size if shape is not None and (size := math.prod(shape)) <= MAX_ELEMENTS else None


def named_elements(value: Value) -> tuple[Dim, ...] | None:
    """Like `elements`, but gives those of any small integer tensor an unknown each, which all its readers share."""
    if value.const is None and value.data is None and (size := small_size(value)) is not None:
        value.data = tuple(unknown(*INTEGER_RANGES[value.dtype]) for _ in range(size))
    return elements(value)


def numbers(value: Value | None) -> tuple[int, ...] | None:
    """The elements, if each is a known integer."""
    items = elements(value)
    return cast("tuple[int, ...]", items) if items is not None and all(isinstance(i, int) for i in items) else None


def dims_operand(node: Node, name: str) -> tuple[Dim, ...] | None:
    """An integer list that is an attribute or an input, depending on the opset. None if it is absent."""
    moved = MOVED_ATTRIBUTES[node.op][name]
    if node.opset < moved.since:
        setting = node.attr(name)
        return (setting,) if isinstance(setting, int) else cast("tuple[int, ...] | None", setting)
    value = node.optional_input(moved.position)
    if value is None:
        return None
    if (items := named_elements(value)) is None:
        constant_tensor(value)  # says why
        raise Refusal(f"its {name} is no short list of integers")
    return items


def numbers_operand(node: Node, name: str) -> tuple[int, ...] | None:
    items = dims_operand(node, name)
    if items is not None and not all(isinstance(item, int) for item in items):
        constant_tensor(node.input(MOVED_ATTRIBUTES[node.op][name].position))  # refuses, and says why
    return cast("tuple[int, ...] | None", items)


def floats(value: Value) -> Array | None:
    """A small float32 or float64 tensor that a few steps of arithmetic make from constants and fixed sizes."""
    steps = iter(range(_MAX_FLOAT_STEPS))

    def compute(value: Value) -> Array:
        shape, node = value.static_shape, value.producer
        if shape is None or math.prod(shape) > MAX_ELEMENTS or next(steps, None) is None:
            raise Refusal("it is too costly")
        if value.const is not None:
            return value.const.array()
        if (items := numbers(value)) is not None:
            return np.array(items, numpy_dtype(value.dtype)).reshape(shape)
        if node is None or node.opset < 7 or value.dtype not in WIDE_FLOATS:
            raise Refusal("it is not known")
        if node.op == "Cast" or node.op in RESHAPES:
            return compute(node.input()).astype(numpy_dtype(value.dtype)).reshape(shape)
        if node.op == "Concat":
            return np.concatenate([compute(each) for each in node.reads()], node.attr("axis"))
        if node.op == "Gather":
            return np.asarray(np.take(compute(node.input(0)), compute(node.input(1)), node.attr("axis")))
        require(node.op in EXACT_ARITHMETIC, "it is not known")
        return np.asarray(EXACT_ARITHMETIC[node.op](*map(compute, node.reads())))

    try:
        with np.errstate(all="ignore"):
            result = compute(value)
    except Refusal:
        return None
    return result if result.dtype in (np.float32, np.float64) and np.isfinite(result).all() else None
