"""Turning the masks on attention scores into the one that the op takes.

The op answers a row whose every position is masked with zeros. onnxruntime takes the lowest finite number for a mask
too, where Softmax would weigh such a row evenly, and it broadcasts a mask over the batch and the heads only.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from optimizer.graph import Shape, Value
from optimizer.graph.tensor import numpy_dtype
from optimizer.rewrite import Context, Patch, require

from ...facts import scalar
from ...ranges import range_of

_ABSORBING = -1e30
"""Adding a float32 score to a number this low leaves it as it is."""
_ABSORBED = 1e22
"""That holds for scores up to this size."""
_NEGLIGIBLE = 200
"""A score that is this far below another gets a weight of 0."""


class Mask(NamedTuple):
    """A tensor that is added to the scores or, if `fill` is set, a condition that tells where they are kept."""

    value: Value
    scores: Shape
    fill: float | None = None
    keeps_where: bool = True


def require_usable(masks: list[Mask], dtype: int) -> None:
    for mask in masks:
        rank = mask.value.rank
        require(rank is not None and rank <= len(mask.scores), f"its mask '{mask.value.name}' may add axes")
        if mask.fill is not None:
            limit = -math.inf if dtype == TensorProto.FLOAT16 else -1e9 if len(masks) == 1 else _ABSORBING
            require(mask.fill <= limit, f"masked scores are set to {mask.fill:g}, which adding a mask cannot reproduce")


def require_replaceable(masks: list[Mask], peak: float) -> None:
    """A Where discards a score whatever it is. Adding a low number only does that to a moderate one."""
    for mask in masks:
        if mask.fill is not None:
            is_moderate = peak < min(_ABSORBED, -mask.fill - _NEGLIGIBLE)
            require(is_moderate, "a score that its Where discards may be huge, infinite or NaN, and would get through")


def combined(patch: Patch, masks: list[Mask], heads: int, dtype: int) -> Value:
    """One tensor to add to scores of shape [batch, heads, queries, keys]."""
    total: Value | None = None
    for mask in masks:
        value = _aligned(patch, mask, heads)
        if mask.fill is None:
            total = patch.op("Add", total, value) if total else value
        else:
            branches = total or patch.constant(0, dtype), patch.constant(min(mask.fill, _ABSORBING), dtype)
            total = patch.op("Where", value, *(branches if mask.keeps_where else branches[::-1]))
    assert total is not None
    return total


def _aligned(patch: Patch, mask: Mask, heads: int) -> Value:
    """The mask with at least one axis, and with batch and heads on separate ones."""
    shape = mask.value.shape or ()
    if not shape:
        return patch.op("Unsqueeze", mask.value, axes=[0])
    if len(mask.scores) == 4 or len(shape) < 3 or shape[0] == 1:
        return mask.value
    value = patch.op("Unsqueeze", mask.value, axes=[1])
    return value if heads == 1 else patch.op("Reshape", value, shape=[-1, heads, 0, 0])


def keeping_masked_rows(patch: Patch, mask: Value, is_guarded: bool, context: Context[None]) -> Value:
    """A mask under which a fully masked row gives what it gave before: an even mix, NaN or, if guarded, zeros."""
    dtype = mask.dtype
    lowest = np.finfo(numpy_dtype(dtype)).min
    above = np.nextafter(lowest, lowest.dtype.type(0))
    if mask.const is not None and (mask.const.array().max(axis=-1) > lowest).all():
        return mask
    if dtype == TensorProto.FLOAT16:
        # No float16 mask is low enough to absorb a score, but it would round it away. Softmax ignores a shift.
        peak = patch.op("ReduceMax", mask, axes=[-1])
        return patch.op("Sub", mask, patch.op("Max", peak, np.array(lowest)) if is_guarded else peak)
    low = range_of(mask, context).low
    if low > float(lowest):
        return mask
    if (choice := mask.made_by("Where")) and (is_guarded or low > -math.inf):
        numbers = [scalar(choice.input(index), choice.input().rank) for index in (1, 2)]
        if None not in numbers:
            lifted = [np.array(above if number == lowest else number, lowest.dtype) for number in numbers]
            return patch.op("Where", choice.input(), *lifted) if lowest in numbers else mask
    if low == float(lowest):
        return patch.op("Max", mask, np.array(above))
    if is_guarded:
        return patch.op("Where", patch.op("Equal", mask, np.array(lowest)), np.array(above), mask)
    # This adds nothing to an ordinary row, one step to a row of the lowest number, and NaN to a row of -inf.
    peak = patch.op("ReduceMax", mask, axes=[-1])
    return patch.op("Add", mask, patch.op("Sub", patch.op("Max", peak, np.array(above)), peak))
