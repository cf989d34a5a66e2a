"""Following the elements of small integer tensors through the ops that exporters compute shapes with."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Graph, Node, Refusal, Value
from optimizer.graph.dims import Dim, Expr, bounds, leaves, unknown
from optimizer.graph.operands import fixed_shape, known_shape
from optimizer.ops.arguments import permutation, reduced_axes, sliced, split_sizes
from optimizer.ops.elements import INTEGER_RANGES, floats, named_elements, numbers
from optimizer.ops.floors import larger, note_floor, ordered, smaller, truncated_quotient
from optimizer.ops.traits import MOVES, RESHAPES

Items: TypeAlias = Sequence[Dim | None]
"""None stands for an element that is not known."""
Scalar: TypeAlias = Callable[..., Dim | None]

_MAX_FACTOR_BY_DTYPE: dict[int, int] = {TensorProto.INT32: 2**16, TensorProto.INT64: 2**32}
"""Sizes, and their products with numbers up to these, are taken to fit the type that a model computes them in."""


def output_data(node: Node, index: int, dtype: int, shape: tuple[int, ...]) -> tuple[Dim, ...] | None:
    """The elements of an output whose type and shape are known."""
    if node.op == "Split":
        items = _split(node, index)
    elif node.op in _SCALAR_RULES:
        items = _elementwise(node, shape) if node.opset >= 7 else None
    else:
        items = _RULES[node.op](node, shape)
    if items is None or len(items) != math.prod(shape):
        return None
    if node.op not in MOVES and node.op != "Shape":
        items = [item if item is not None and _fits(item, dtype) else None for item in items]
    if items and all(item is None for item in items):
        return None
    return tuple(unknown(*INTEGER_RANGES[dtype]) if item is None else item for item in items)


def _fits(item: Dim, dtype: int) -> bool:
    """Whether the type holds the number without wrapping around."""
    (least, most), (low, high) = INTEGER_RANGES[dtype], bounds(item)
    if least <= low and high <= most:
        return True
    if not isinstance(item, Expr) or max(map(abs, item.terms.values())) > _MAX_FACTOR_BY_DTYPE.get(dtype, 0):
        return False
    return all(leaf.bounds in ((0, math.inf), (0, 1)) for leaf in leaves(item))


def _items(value: Value) -> tuple[Dim, ...]:
    if (items := named_elements(value)) is None:
        raise Refusal("its input is not known")
    return items


def _array(value: Value) -> Array:
    return np.array(_items(value), object).reshape(fixed_shape(value))


def _flat(array: Array) -> Items:
    return list(np.asarray(array, object).flat)


def _shape(node: Node, shape: tuple[int, ...]) -> Items:
    dims = known_shape(node.input())[node.attrs.get("start") : node.attrs.get("end")]
    for dim in dims:
        note_floor(node, dim, 0)
    return dims


def _cast(node: Node, shape: tuple[int, ...]) -> Items | None:
    to_bool = (node.attrs.get("to") or node.input(-1).dtype) == TensorProto.BOOL
    if (items := named_elements(node.input())) is not None:
        return [_negated(_equal(node.graph, item, 0)) for item in items] if to_bool else items
    if (array := floats(node.input())) is None:
        return None
    return [int(bool(number) if to_bool else number) for number in array.ravel().tolist()]


def _gather(node: Node, shape: tuple[int, ...]) -> Items | None:
    source, indices = node.input(), numbers(node.input(1))
    if indices is None or (items := named_elements(source)) is None:
        return None
    if source.rank == 1:
        return [items[index] for index in indices]
    return _flat(np.take(_array(source), np.array(indices, np.int64), node.attr("axis")))


def _concat(node: Node, shape: tuple[int, ...]) -> Items | None:
    if len(shape) == 1:
        return [item for value in node.reads() for item in _items(value)]
    return _flat(np.concatenate([_array(value) for value in node.reads()], node.attr("axis", 1)))


def _split(node: Node, index: int) -> Items | None:
    array, axis = _array(node.input()), node.attr("axis", 0)
    sizes = split_sizes(node, array.shape[axis])
    start, size = sum(sizes[:index]), sizes[index]
    if not (isinstance(start, int) and isinstance(size, int)) or start + size > array.shape[axis]:
        return None
    return _flat(np.take(array, np.arange(start, start + size), axis))


def _tile(node: Node, shape: tuple[int, ...]) -> Items | None:
    repeats = numbers(node.input(1))
    return repeats and _flat(np.tile(_array(node.input()), repeats))


def _constant_of_shape(node: Node, shape: tuple[int, ...]) -> Items:
    return [int(node.attrs["value"].array().item())] * math.prod(shape)


def _range(node: Node, shape: tuple[int, ...]) -> Items:
    [start], [delta] = _items(node.input(0)), _items(node.input(2))
    return [start + delta * index for index in range(shape[0])]


def _reduce(node: Node, shape: tuple[int, ...]) -> Items | None:
    items = _items(node.input())
    if not items or shape == node.input().shape:
        return items or None
    combine = _SCALAR_RULES[_REDUCED_WITH[node.op]]
    array, axes = _array(node.input()), reduced_axes(node)
    rows = np.moveaxis(array, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return [reduce(lambda a, b: combine(node.graph, a, b), row) for row in rows.tolist()]


def _stretched(value: Value, shape: tuple[int, ...]) -> Items:
    items, size = _items(value), math.prod(shape)
    if len(items) in (1, size):
        return items * size if len(items) == 1 else items
    return _flat(np.broadcast_to(_array(value), shape))


def _elementwise(node: Node, shape: tuple[int, ...]) -> Items | None:
    function = _truncated_remainder if node.op == "Mod" and node.attrs.get("fmod") else _SCALAR_RULES[node.op]
    columns = zip(*(_stretched(value, shape) for value in node.reads()), strict=True)
    return [function(node.graph, *operands) for operands in columns]


def _less(graph: Graph, a: Dim, b: Dim) -> Dim | None:
    return 1 if ordered(graph, a + 1, b) else 0 if ordered(graph, b, a) else None


def _equal(graph: Graph, a: Dim, b: Dim) -> Dim | None:
    return 1 if a == b else 0 if ordered(graph, a + 1, b) or ordered(graph, b + 1, a) else None


def _negated(truth: Dim | None) -> Dim | None:
    return None if truth is None else 1 - truth


def _truncated_remainder(graph: Graph, a: Dim, b: Dim) -> Dim | None:
    quotient = truncated_quotient(graph, a, b)
    is_exact = max(map(abs, bounds(a))) < 2**53 or (isinstance(a, Expr) and not a.newest)  # runtimes go through floats
    return a - quotient * b if quotient is not None and is_exact else None


def _where(graph: Graph, condition: Dim, a: Dim, b: Dim) -> Dim | None:
    return a if condition == 1 or a == b else b if condition == 0 else None


_SCALAR_RULES: dict[str, Scalar] = {
    "Abs": lambda graph, a: larger(graph, a, -a),
    "Add": lambda graph, a, b: a + b,
    "And": smaller,
    "Div": truncated_quotient,
    "Equal": _equal,
    "Greater": lambda graph, a, b: _less(graph, b, a),
    "GreaterOrEqual": lambda graph, a, b: _negated(_less(graph, a, b)),
    "Less": _less,
    "LessOrEqual": lambda graph, a, b: _negated(_less(graph, b, a)),
    "Max": lambda graph, *items: reduce(lambda a, b: larger(graph, a, b), items),
    "Min": lambda graph, *items: reduce(lambda a, b: smaller(graph, a, b), items),
    "Mod": lambda graph, a, b: None if b == 0 else a % b,
    "Mul": lambda graph, a, b: a * b,
    "Neg": lambda graph, a: -a,
    "Not": lambda graph, a: 1 - a,
    "Or": larger,
    "Relu": lambda graph, a: larger(graph, a, 0),
    "Sub": lambda graph, a, b: a - b,
    "Where": _where,
    "Xor": lambda graph, a, b: _negated(_equal(graph, a, b)),
}
_REDUCED_WITH = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_RULES: dict[str, Callable[[Node, tuple[int, ...]], Items | None]] = {
    **dict.fromkeys(("Identity", *RESHAPES), lambda node, shape: _items(node.input())),
    **dict.fromkeys(_REDUCED_WITH, _reduce),
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": lambda node, shape: _stretched(node.input(), shape),
    "Gather": _gather,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda node, shape: [math.prod(known_shape(node.input()))],
    "Slice": lambda node, shape: _flat(sliced(node, _array(node.input()))),
    "Tile": _tile,
    "Transpose": lambda node, shape: _flat(_array(node.input()).transpose(permutation(node))),
}

DATA_OPS = frozenset({"Split", *_SCALAR_RULES, *_RULES})
"""The ops whose elements are followed."""
