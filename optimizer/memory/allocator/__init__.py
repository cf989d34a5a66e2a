"""Static allocation: give buffers with known lifetimes offsets in one arena that is as small as possible."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optimizer.memory.allocator.problem import Problem
from optimizer.memory.allocator.strategy import place

DEFAULT_STEPS = 600_000
MAX_TOTAL_SIZE = 1 << 60


class Buffer(NamedTuple):
    """A block of `size` bytes that is live over [start, end)."""

    start: int
    end: int
    size: int


class Allocation(NamedTuple):
    """One offset per buffer, the size of the arena, and a size that no arena can go below."""

    offsets: list[int]
    size: int
    lower_bound: int


def allocate(buffers: Sequence[Buffer], steps: int = DEFAULT_STEPS) -> Allocation:
    """Place the buffers. The same arguments always give the same result.

    A greedy placement is kept if it meets the lower bound. Otherwise a search improves on it for up to about `steps`
    steps (the attempt under way is finished), and for far fewer if the gap is narrow or the buffers are many.
    With `steps=0` there is no search. A buffer with no bytes or no lifetime gets offset 0.
    """
    for index, (start, end, size) in enumerate(buffers):
        if size < 0 or end < start:
            raise ValueError(f"buffer {index} has a negative size or lifetime: {size} bytes over [{start}, {end})")
    occupying = [index for index, (start, end, size) in enumerate(buffers) if size and start < end]
    if not occupying:
        return Allocation([0] * len(buffers), 0, 0)
    occupying.sort(key=lambda index: buffers[index].start)
    sizes = [buffers[index].size for index in occupying]
    if sum(sizes) > MAX_TOTAL_SIZE:
        raise ValueError(f"the buffers add up to {sum(sizes)} bytes; the limit is {MAX_TOTAL_SIZE}")

    problem = Problem(
        starts=np.array([buffers[index].start for index in occupying], dtype=np.int64),
        ends=np.array([buffers[index].end for index in occupying], dtype=np.int64),
        sizes=np.array(sizes, dtype=np.int64),
    )
    placement = place(problem, steps)
    offsets = np.zeros(len(buffers), dtype=np.int64)
    offsets[occupying] = placement
    return Allocation(offsets.tolist(), problem.height(placement), problem.lower_bound)


def find_overlap(buffers: Sequence[Buffer], offsets: Sequence[int]) -> tuple[int, int] | None:
    """Return the indices of two buffers that share a byte while both are live, or None."""
    if len(offsets) != len(buffers):
        raise ValueError(f"there are {len(buffers)} buffers but {len(offsets)} offsets")
    by_offset = sorted(range(len(buffers)), key=offsets.__getitem__)
    rank_of = {index: rank for rank, index in enumerate(by_offset)}
    live = bytearray(len(buffers))
    occupying = [(index, each) for index, each in enumerate(buffers) if each.size > 0 and each.start < each.end]
    events = [event for index, each in occupying for event in ((each.start, True, index), (each.end, False, index))]
    for _, starts, index in sorted(events):  # at one moment, ends come before starts
        rank = rank_of[index]
        live[rank] = starts
        if not starts:
            continue
        # The buffers that were already live are disjoint, so only the nearest one on each side can collide.
        for below, above in (live.rfind(1, 0, rank), rank), (rank, live.find(1, rank + 1)):
            lower, upper = by_offset[below], by_offset[above]
            if below >= 0 and above >= 0 and offsets[lower] + buffers[lower].size > offsets[upper]:
                return min(lower, upper), max(lower, upper)
    return None
