"""Greedy placers that put each buffer into a gap between those already placed."""

from bisect import bisect_left, insort

import numpy as np

from optimizer.memory.allocator.problem import UNREACHABLE, Effort, Ints, Problem


def first_fit(problem: Problem, order: Ints, effort: Effort) -> Ints:
    """Put each buffer in turn at the lowest free offset. Time and memory grow with `problem.conflicts`."""
    count = problem.count
    effort.steps += 5 + count // 20 + problem.conflicts // 250
    turns = np.empty(count, dtype=np.int64)
    turns[order] = np.arange(count)
    later = problem.later_conflicts
    first_pair = later.cumsum() - later
    one = np.repeat(turns, later)
    other = turns[np.arange(problem.conflicts) + np.repeat(np.arange(1, count + 1) - first_pair, later)]
    pairs = np.sort(np.maximum(one, other) * count + np.minimum(one, other))
    bounds = np.searchsorted(pairs, np.arange(count + 1) * count).tolist()
    earlier = (pairs % count).data

    placed: list[tuple[int, int]] = []
    for turn, size in enumerate(problem.sizes[order].tolist()):
        offset = 0
        for low, high in sorted([placed[rival] for rival in earlier[bounds[turn] : bounds[turn + 1]]]):
            if low - offset >= size:
                break
            if high > offset:
                offset = high
        placed.append((offset, offset + size))
    return np.array([offset for offset, _ in placed], dtype=np.int64)[turns]


def best_fit_in_time(problem: Problem, effort: Effort, *, backwards: bool) -> Ints:
    """Allocate and free in time order, as a heap would. The cost does not depend on how many buffers are live."""
    count = problem.count
    effort.steps += 5 + count // 8
    starts, ends = (-problem.ends, -problem.starts) if backwards else (problem.starts, problem.ends)
    # Of buffers that start together, the longest-lived goes first, so that the others free a contiguous range.
    events = np.lexsort((np.concatenate((ends, -ends)), np.concatenate((2 * ends, 2 * starts + 1))))
    sizes = problem.sizes.tolist()
    offsets = [0] * count
    gaps = _Gaps()
    for event in events.tolist():
        if event < count:
            gaps.release(offsets[event], offsets[event] + sizes[event])
        else:
            offsets[event - count] = gaps.take(sizes[event - count])
    return np.array(offsets, dtype=np.int64)


class _Gaps:
    """The free ranges of an unbounded arena."""

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._high_of: dict[int, int] = {}
        self._low_of: dict[int, int] = {}
        self._add(0, UNREACHABLE)

    def take(self, size: int) -> int:
        room, low = self._by_size.pop(bisect_left(self._by_size, (size, 0)))
        del self._high_of[low], self._low_of[low + room]
        if room > size:
            self._add(low + size, low + room)
        return low

    def release(self, low: int, high: int) -> None:
        if low in self._low_of:
            low = self._low_of[low]
            self._remove(low)
        if high in self._high_of:
            high = self._remove(high)
        self._add(low, high)

    def _add(self, low: int, high: int) -> None:
        self._high_of[low] = high
        self._low_of[high] = low
        insort(self._by_size, (high - low, low))

    def _remove(self, low: int) -> int:
        high = self._high_of.pop(low)
        del self._low_of[high], self._by_size[bisect_left(self._by_size, (high - low, low))]
        return high
