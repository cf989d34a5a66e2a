"""Reshapes that hold at every dynamic size, for the passes that change a tensor's layout."""

from collections.abc import Sequence

from optimizer.graph import Dim, Value
from optimizer.ops.floors import ordered
from optimizer.rewrite import Patch, require


def reshaped(patch: Patch, value: Value, shape: Sequence[Dim]) -> Value:
    """`value` under another shape. Dynamic sizes must stay on their axis, but for one."""
    require(0 not in shape, "its tensors are empty")
    if value.shape == tuple(shape):
        return value
    require(can_reshape(value, shape), "more than one of its sizes is dynamic; pass --input-shape")
    return patch.op("Reshape", value, shape=_entries(value, shape))


def can_reshape(value: Value, shape: Sequence[Dim]) -> bool:
    """Whether a constant can describe the shape to a Reshape, which infers no size beside one that is 0."""
    entries = _entries(value, shape)
    if 0 in shape or entries.count(-1) > 1:
        return False
    copied = [size for size, entry in zip(shape, entries, strict=True) if entry == 0]
    return -1 not in entries or all(ordered(value.graph, 1, size) for size in copied)


def _entries(value: Value, shape: Sequence[Dim]) -> list[int]:
    old = dict(enumerate(value.shape or ()))
    return [size if isinstance(size, int) else 0 if old.get(axis) == size else -1 for axis, size in enumerate(shape)]
