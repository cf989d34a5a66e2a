"""A greedy placer that fills the arena from the bottom up and learns from pass to pass where room is short."""

from collections.abc import Iterator
from heapq import heappop, heappush

import numpy as np

from optimizer.memory.allocator.problem import UNREACHABLE, Effort, Floats, Ints, Problem

_WIDE_VALLEY = 2048


def skyline_passes(problem: Problem, effort: Effort) -> Iterator[Ints]:
    """Yield placements without end, each giving more priority to the sections where the earlier ones overflowed."""
    pressure = problem.loads.astype(np.float64)
    while True:
        # The tenth power, by multiplication because pow() rounds differently from one machine to the next.
        squared = np.square(pressure / problem.lower_bound)
        urgency = problem.totals(np.square(np.square(squared)) * squared + 1e-6)
        offsets = _fill(problem, urgency, pressure.copy(), effort)
        yield offsets
        pressure += problem.overflow(offsets, problem.lower_bound)


def _fill(problem: Problem, urgency: Floats, pressure: Floats, effort: Effort) -> Ints:
    """Keep covering the most pressed section of the lowest valley with the most urgent buffer that fits in it."""
    starts, ends, sizes = problem.starts.tolist(), problem.ends.tolist(), problem.sizes.tolist()
    first_from: list[int] = np.searchsorted(problem.starts, np.arange(problem.sections + 1)).tolist()
    # Zero marks a placed buffer.
    ranks = np.empty(problem.count, dtype=np.int64)
    ranks[np.argsort(-urgency, kind="stable")] = np.arange(problem.count, 0, -1)

    def choose(left: int, right: int) -> int | None:
        first, last = first_from[left], first_from[right]
        fitting = ranks[first:last] * (problem.ends[first:last] <= right)
        best = int(fitting.argmax())
        if not fitting[best]:
            return None
        # Splitting a wide valley near its middle keeps the total length scanned near-linear.
        margin = (right - left) // 4 if right - left > _WIDE_VALLEY else 0
        section = left + margin + int(pressure[left + margin : right - margin].argmax())
        if not starts[first + best] <= section < ends[first + best]:
            last = first_from[section + 1]
            covering = fitting[: last - first] * (problem.ends[first:last] > section)
            if covering[best_covering := int(covering.argmax())]:
                best = best_covering
        return first + best

    offsets = [0] * problem.count
    skyline = _Skyline(problem.sections)
    unplaced = problem.count
    scanned = 0
    while unplaced:
        height, left, right = skyline.pop_lowest()
        scanned += right - left
        buffer = choose(left, right)
        if buffer is None:
            skyline.add(skyline.lower_neighbour(left, right), left, right)
            continue
        start, end = starts[buffer], ends[buffer]
        offsets[buffer] = height
        ranks[buffer] = 0
        pressure[start:end] -= sizes[buffer]
        unplaced -= 1
        skyline.add(height + sizes[buffer], start, end)
        if left < start:
            skyline.add(height, left, start)
        if end < right:
            skyline.add(height, end, right)
    effort.steps += 5 + problem.count // 2 + scanned // 10_000
    return np.array(offsets, dtype=np.int64)


class _Skyline:
    """The upper outline of the placed buffers, as flat segments (height, left, right)."""

    def __init__(self, sections: int) -> None:
        self._starting: dict[int, tuple[int, int, int]] = {}
        self._ending: dict[int, tuple[int, int, int]] = {}
        self._heap: list[tuple[int, int, int]] = []
        self.add(0, 0, sections)

    def add(self, height: int, left: int, right: int) -> None:
        if (before := self._ending.get(left)) and before[0] == height:
            left = self._ending.pop(left)[1]
        if (after := self._starting.get(right)) and after[0] == height:
            right = self._starting.pop(right)[2]
        self._starting[left] = self._ending[right] = segment = height, left, right
        heappush(self._heap, segment)

    def pop_lowest(self) -> tuple[int, int, int]:
        while True:
            segment = heappop(self._heap)
            # Segments that were merged into a neighbour are still in the heap.
            if self._starting.get(segment[1]) is segment:
                del self._starting[segment[1]], self._ending[segment[2]]
                return segment

    def lower_neighbour(self, left: int, right: int) -> int:
        wall = (UNREACHABLE, 0, 0)
        return min(self._ending.get(left, wall)[0], self._starting.get(right, wall)[0])
