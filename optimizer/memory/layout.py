"""How a tensor's elements lie in memory: their size, strides and extent."""

import math
from functools import cache, lru_cache
from typing import TypeAlias, cast

from optimizer.graph import Value
from optimizer.graph.tensor import COMPUTE_FLOATS, byte_size

Ints: TypeAlias = tuple[int, ...]


def shape_of(value: Value) -> Ints:
    """The shape of a tensor that is known to have a fixed one."""
    return cast("Ints", value.shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@cache
def element_size(dtype: int, float_bytes: int | None) -> int:
    """Zero for the types that pack several elements into a byte, which have no strides and share no memory."""
    if float_bytes and dtype in COMPUTE_FLOATS:
        return float_bytes
    return byte_size(dtype, 8) // 8


def compact_size(value: Value, float_bytes: int | None) -> int:
    elements = math.prod(shape_of(value))
    return elements * element_size(value.dtype, float_bytes) or byte_size(value.dtype, elements)


@lru_cache(maxsize=4096)
def row_major_strides(shape: Ints, element: int, row_alignment: int = 1) -> Ints:
    strides = [element] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        stride = strides[axis + 1] * shape[axis + 1]
        strides[axis] = round_up(stride, row_alignment) if axis == len(shape) - 2 else stride
    return tuple(strides)


def is_contiguous(shape: Ints, strides: Ints, element: int) -> bool:
    compact = row_major_strides(shape, element)
    return strides == compact or all(n == 1 or a == b for n, a, b in zip(shape, strides, compact, strict=True))


def offset_of(starts: Ints, strides: Ints) -> int:
    return sum(start * stride for start, stride in zip(starts, strides, strict=True))
