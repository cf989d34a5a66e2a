"""Static allocation: give buffers with known lifetimes offsets in one arena that is as small as possible."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

DEFAULT_STEPS = 400_000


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


def lower_bound(buffers: Sequence[Buffer]) -> int:
    """Return the most bytes that are live at once."""
    changes = (-buffers[index].size if ends else buffers[index].size for ends, index in _events(buffers))
    return max(accumulate(changes), default=0)


def allocate(buffers: Sequence[Buffer], alignment: int = 1, steps: int = DEFAULT_STEPS) -> Allocation:
    """Place the buffers, with sizes rounded up to `alignment`."""
    padded = [Buffer(start, end, -(-size // alignment) * alignment) for start, end, size in buffers]
    offsets = [0] * len(padded)
    live: list[tuple[int, int]] = []
    for ends, index in _events(padded):
        size = padded[index].size
        if ends:
            live.remove((offsets[index], offsets[index] + size))
            continue
        for low, high in live:
            if low - offsets[index] >= size:
                break
            offsets[index] = high
        insort(live, (offsets[index], offsets[index] + size))
    arena = max((offset + buffer.size for offset, buffer in zip(offsets, padded, strict=True)), default=0)
    return Allocation(offsets, arena, lower_bound(padded))


def find_overlap(buffers: Sequence[Buffer], offsets: Sequence[int]) -> tuple[int, int] | None:
    """Return the indices of two buffers that share a byte while both are live, or None."""
    live: list[tuple[int, int]] = []
    for ends, index in _events(buffers):
        offset = offsets[index]
        position = bisect_left(live, (offset, index))
        if ends:
            del live[position]
            continue
        # The live buffers are disjoint and sorted, so only the two neighbours can collide.
        for other_offset, other in live[max(position - 1, 0) : position + 1]:
            if other_offset < offset + buffers[index].size and offset < other_offset + buffers[other].size:
                return min(index, other), max(index, other)
        live.insert(position, (offset, index))
    return None


def _events(buffers: Sequence[Buffer]) -> list[tuple[bool, int]]:
    """List (ends, index) in time order, ends before starts, for the buffers that occupy any memory."""
    events = []
    for index, (start, end, size) in enumerate(buffers):
        if size > 0 and start < end:
            events += (start, True, index), (end, False, index)
    return [(not starts, index) for _, starts, index in sorted(events)]
