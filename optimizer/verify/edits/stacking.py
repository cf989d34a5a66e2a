"""Holding the result for a batch against the results for its groups of samples, however the batch is laid out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from optimizer.graph import Array
from optimizer.verify.tolerance import Difference, Tolerance, measure, worst


def measure_batch(parts: Sequence[Any], actual: Any, size: int, group: int, tolerance: Tolerance) -> Difference:
    """`parts` are the results for `group` samples each, and `actual` is that for the first `size` of all those."""
    used = parts[: -(-size // group)]
    if all(isinstance(each, np.ndarray) and not each.size for each in (*used, actual)):
        return Difference()
    differences = [measure(expected, actual, tolerance) for expected in _stacked(used, actual, size, group)]
    if all(type(part) is type(actual) for part in used):
        if isinstance(actual, list) and all(len(part) == len(actual) for part in used):
            items = zip(zip(*used, strict=True), actual, strict=True)
            differences.append(worst(measure_batch(*each, size, group, tolerance) for each in items))
        elif not differences and np.shape(actual) == np.shape(used[0]):  # right only if it is the same for all samples
            same = worst(measure(part, actual, tolerance) for part in used)
            differences.append(same if same.agrees else Difference(False, unlike="holds one result for all samples"))
    return min(
        differences,
        key=lambda each: (not each.agrees, bool(each.unlike), each.relative),
        default=Difference(False, unlike=f"has shape {_shape(actual)}, and {_shape(used[0])} in the original"),
    )


def are_distinct(parts: Sequence[Any], tolerance: Tolerance) -> bool:
    """Whether a sample that took another's place would show."""
    return any(not measure(parts[0], part, tolerance).agrees for part in parts[1:])


def keeps_apart(results: Sequence[Array], group: int, tolerance: Tolerance) -> bool:
    """Whether one tensor holds `group` results, each of which follows its sample and depends on no other.

    `results` are those for some samples, for others, for the first rolled by one, and for the first with one replaced.
    """
    for _, outer in _layouts(results[0].shape, group):
        first, other, rolled, replaced = (result.reshape(outer, group, -1) for result in results)
        expected = np.concatenate([other[:, :1], first[:, 1:]], axis=1)
        follows_sample = measure(np.roll(first, 1, axis=1), rolled, tolerance).agrees
        if follows_sample and measure(expected, replaced, tolerance).agrees:
            return True
    return False


def _shape(content: Any) -> list[int]:
    return [len(content)] if isinstance(content, list) else list(np.shape(content))


def _layouts(shape: tuple[int, ...], group: int) -> Iterator[tuple[int, int]]:
    """Each axis that may hold the samples, with how many runs of them the tensor then has."""
    for axis, length in enumerate(shape if math.prod(shape) else ()):
        if length % group == 0:
            rest = length // group
            small = [factor for factor in range(1, math.isqrt(rest) + 1) if rest % factor == 0]
            for factor in sorted({*small, *(rest // factor for factor in small)}):
                yield axis, math.prod(shape[:axis]) * factor


def _stacked(parts: Sequence[Any], actual: Any, size: int, group: int) -> Iterator[Any]:
    """The ways to put the parts together that give the shape of `actual`."""
    if all(isinstance(each, list) for each in (*parts, actual)):
        items = [item for part in parts for item in part]
        yield items[:size] if len(items) == len(parts) * group else items
    if not all(isinstance(each, np.ndarray) for each in (*parts, actual)):
        return
    shape = parts[0].shape

    def may_grow(axis: int) -> bool:
        """A row that swallows the samples behind an axis of length 1 is a batch of 1 that was built in."""
        return group > 1 or 1 not in shape[:axis] or all(part.shape[axis] == 1 for part in parts)

    if all(part.shape == shape for part in parts):
        for axis, outer in _layouts(shape, group):
            grown = (*shape[:axis], shape[axis] // group * size, *shape[axis + 1 :])
            if actual.shape == grown and may_grow(axis):
                joined = np.concatenate([part.reshape(outer, group, -1) for part in parts], axis=1)
                yield joined[:, :size].reshape(grown)
        for axis in range(len(shape) + 1):  # a Squeeze without axes drops a batch of 1
            if group == 1 and actual.shape == (*shape[:axis], size, *shape[axis:]):
                yield np.stack(parts, axis)
    for axis in range(len(shape) if size % group == 0 else 0):
        others = {(*each.shape[:axis], *each.shape[axis + 1 :], each.ndim) for each in (*parts, actual)}
        if len(others) == 1 and sum(part.shape[axis] for part in parts) == actual.shape[axis] and may_grow(axis):
            yield _with_sample_numbers(parts, actual, axis, group)


def _with_sample_numbers(parts: Sequence[Array], actual: Array, axis: int, group: int) -> Array:
    """The parts end to end. A list of detections has a column that says which sample each is from."""
    joined = np.concatenate(parts, axis)
    if joined.ndim > 2 or joined.dtype.kind not in "iuf" or not joined.size:
        return joined
    firsts = np.repeat(np.arange(len(parts)) * group, [part.shape[axis] for part in parts])
    expected, seen = (np.moveaxis(each, axis, 0).reshape(len(firsts), -1) for each in (joined, actual))
    is_numbering = (np.isin(expected, range(group)) & (seen == expected + firsts[:, None])).all(axis=0)
    renumbered = np.where(is_numbering, seen, expected)
    return np.moveaxis(renumbered.reshape(np.moveaxis(joined, axis, 0).shape), 0, axis)
