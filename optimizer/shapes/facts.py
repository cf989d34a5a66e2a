"""What inference says of a value."""

from typing import NamedTuple

from onnx import TypeProto

from optimizer.graph.dims import MAX_RANK, Dim, Expr, Shape, plainest
from optimizer.graph.ir import Value

MAX_SIZE = 2**63 - 1


class Facts(NamedTuple):
    dtype: int = 0
    shape: Shape | None = None
    data: tuple[Dim, ...] | None = None
    container: TypeProto | None = None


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
