"""What inference says of a value, and the table of rules that say it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onnx import TypeProto

from optimizer.graph.dims import Dim, Expr, Shape, unknown
from optimizer.graph.ir import Node, Value

MAX_RANK = 64
MAX_SIZE = 2**63 - 1


class Facts(NamedTuple):
    dtype: int = 0
    shape: Shape | None = None
    data: tuple[Dim, ...] | None = None
    container: TypeProto | None = None


class Contradiction(Exception):
    """A node cannot run on the shapes that it is given."""


ShapeRule: TypeAlias = Callable[[Node], Shape | list[Shape | None] | None]
"""Gives the shape of the first output, or a list with that of each. A `Refusal` means that nothing is known."""

SHAPE_RULES: dict[str, ShapeRule] = {}


def shape_rule(*ops: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(function: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def facts_of(value: Value) -> Facts:
    return Facts(value.dtype, value.shape, value.data, value.container)


def assign(value: Value, facts: Facts) -> None:
    value.dtype, value.shape, value.data, value.container = facts


def learn(value: Value, facts: Facts) -> bool:
    """Add to what is known of a value, and tell whether that changed it."""
    dtype, shape, data, container = facts
    if shape is not None and not _is_possible(shape):
        shape = data = None
    before = value.dtype, value.shape, value.data, value.container
    value.dtype = value.dtype or dtype
    value.shape = _merged(value.shape, shape)
    value.data = _merged(value.data, data)
    if container is not None and (value.container is None or container.ByteSize() > value.container.ByteSize()):
        value.container = container
    return before != (value.dtype, value.shape, value.data, value.container)


def _is_possible(shape: Shape) -> bool:
    for dim in shape:
        if not isinstance(dim, Expr) and not 0 <= dim <= MAX_SIZE:
            return False
    return len(shape) <= MAX_RANK


def _merged(old: tuple[Dim, ...] | None, new: tuple[Dim, ...] | None) -> tuple[Dim, ...] | None:
    if old is None:
        return new
    if new is None or len(new) != len(old) or new == old:
        return old
    return tuple(a if isinstance(a, int) else plainest(b, a) for a, b in zip(old, new, strict=True))


def plainest(*equal_dims: Dim) -> Dim:
    """The first of the simplest: numbers, then functions of input sizes, then those of the oldest unknowns."""
    return min(equal_dims, key=lambda dim: (dim.newest, dim.weight) if isinstance(dim, Expr) else (0, 0))


def unknown_shape(rank: int | None) -> Shape | None:
    return None if rank is None or rank > MAX_RANK else tuple(unknown() for _ in range(rank))


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Contradiction(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def with_dim(shape: Sequence[Dim], axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])
