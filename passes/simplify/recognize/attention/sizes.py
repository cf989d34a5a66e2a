"""Giving Attention operands that agree in size. Its parts broadcast a batch or a length of 1, and the op does not."""

import math
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Array, Dim, Node, Value
from optimizer.graph.dims import Expr, from_atom
from optimizer.graph.dims.order import broadcast
from optimizer.graph.operands import known_shape
from optimizer.ops.floors import ordered
from optimizer.ops.traits import BROADCASTING, LAYOUT_OPS, RESHAPES
from optimizer.rewrite import Context, Patch

from ..matching import variable_input
from .scores import Scores

_KEEP_EMPTY = LAYOUT_OPS | BROADCASTING | {"Cast", "Expand"}
_MOST_ANCESTORS = 40

Axis = tuple[Value, int]


class Widening(NamedTuple):
    """The batch and the lengths of the queries and the keys that the op must get."""

    batch: Dim
    rows: Dim
    keys: Dim | None
    """None leaves the keys as long as they are."""
    masks: list[Value]
    rank: int
    """That of the scores."""

    def emit(self, patch: Patch, operands: list[Value]) -> list[Value]:
        """Expand the queries, keys and values, each [batch, ..., length, features], where they may fall short."""
        query, _, value = operands
        batches = [(each, 0) for each in (*operands, *(mask for mask in self.masks if mask.rank == self.rank))]
        rows = [(each, -2) for each in (query, *self.masks) if len(known_shape(each)) > 1]
        lengths = [(self.rows, rows), (self.keys, [(value, -2)]), (None, [])]
        measure = cache(partial(_broadcast_size, patch))
        widened = []
        for operand, (length, axes) in zip(operands, lengths, strict=True):
            shape = known_shape(operand)
            sizes: list[Value | Array] = [np.ones(1, np.int64)] * len(shape)
            if shape[0] != self.batch:
                sizes[0] = measure(_wider(batches, shape[0]))
            if length is not None and shape[-2] != length:
                sizes[-2] = measure(_wider(axes, shape[-2]))
            is_short = any(isinstance(size, Value) for size in sizes)
            widened.append(patch.op("Expand", operand, patch.op("Concat", *sizes, axis=0)) if is_short else operand)
        return widened


def find_widening(scores: Scores, mix: Node, context: Context[None]) -> Widening | None:
    """None if no operand is broadcast, apart from the masks and the heads."""
    query, keys, weights, values = (known_shape(each) for each in (*scores.product.reads(), *mix.reads()))
    product, result = known_shape(scores.product.output), known_shape(mix.output)
    # A cache and new keys add up to 1 only if one of them is empty. The op then refuses more values than that.
    is_sum = isinstance(keys[-1], Expr) and len(keys[-1].terms) > 1
    has_all_keys = keys[-1] in (weights[-1], values[-2]) or ordered(mix.graph, 2, keys[-1])
    key_count = None if has_all_keys or (is_sum and context.is_asked_for) else values[-2]
    has_all_rows = query[-2] == result[-2] and math.prod(product[:-2]) == math.prod(result[:-2])
    pairs = [(query, product), (keys, product), (values, result)]
    has_all_samples = all(own[0] == wanted[0] or len(own) != len(wanted) for own, wanted in pairs)
    if has_all_rows and has_all_samples and key_count is None:
        return None
    return Widening(result[0], result[-2], key_count, [mask.value for mask in scores.masks], len(result))


def regroups(scores: Scores, mix: Node) -> bool:
    """Whether an axis may mean something else in the result than in an operand or a mask."""
    ranks = {value.rank for value in (*scores.product.reads(), *scores.values, *mix.reads())}
    return len(ranks) > 1 or any(value.made_by(*RESHAPES) for value in (*scores.values, mix.input()))


def is_costly(scores: Scores, mix: Node, widening: Widening) -> bool:
    """Whether it would repeat an operand that all samples share, or copy a decoder's cache for its few queries."""
    query, values = scores.product.input(), mix.input(1)
    if widening.batch != 1 and any(known_shape(each)[0] == 1 for each in (*scores.product.reads(), values)):
        return True
    while node := query.made_by("Div", "Mul", *LAYOUT_OPS):
        query = variable_input(node)
    return values.is_input and not query.is_input and known_shape(values)[0] != widening.batch


def _wider(axes: list[Axis], size: Dim) -> tuple[Axis, ...]:
    """The axes that may widen one of this size, without those that add nothing to the earlier ones."""
    found = []
    for value, axis in axes:
        if (wider := broadcast(size, known_shape(value)[axis])) != size:
            found.append((value, axis))
            size = wider
    return tuple(found)


def _broadcast_size(patch: Patch, axes: tuple[Axis, ...]) -> Value:
    """A vector with the one size that these axes broadcast to."""
    sizes = [patch.op("Shape", value, start=axis, end=axis + 1) for value, axis in axes]
    if len(sizes) < 2:
        return sizes[0] if sizes else patch.constant([1], TensorProto.INT64)
    line = patch.op("ConstantOfShape", sizes[0])
    return patch.op("Shape", reduce(partial(patch.op, "Expand"), sizes[1:], line))


def vital_sizes(*operands: Value) -> list[Dim]:
    """The sizes of the inputs that leave one of these tensors empty if they are 0."""
    values = list(operands)
    for value in values:
        if len(values) < _MOST_ANCESTORS and (node := value.made_by(*_KEEP_EMPTY)):
            sources = node.reads() if node.op in BROADCASTING else [node.input()]
            values += [source for source in sources if source.const is None and source not in values]
    return [*dict.fromkeys(size for value in values for dim in value.shape or () for size in _input_factors(dim))]


def _input_factors(dim: Dim) -> list[Dim]:
    if not isinstance(dim, Expr) or len(dim.terms) > 1:
        return []
    [monomial] = dim.terms
    parts = [part for atom in monomial if atom.kind == "broadcast" for part in atom.args]
    own: list[Dim] = [from_atom(atom) for atom in monomial if atom.kind == "input"]
    return own + [size for part in parts for size in _input_factors(part)]
