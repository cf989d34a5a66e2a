"""The array form of an allocation problem, which the greedy placers and the search share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

UNREACHABLE = 1 << 61
"""Higher than any offset, yet small enough that adding a size to it does not overflow."""


@dataclass
class Effort:
    """The work done so far. One step is one search decision on a small problem; other work is charged to match."""

    steps: int = 0


class Problem:
    """Non-empty buffers, sorted by start, with time reduced to sections.

    A section is a maximal set of buffers that are live together; no other moment constrains a placement.
    Buffer i covers the sections [starts[i], ends[i]).
    """

    def __init__(self, starts: Ints, ends: Ints, sizes: Ints) -> None:
        last_start_before_an_end = np.zeros(len(starts), dtype=bool)
        last_start_before_an_end[np.searchsorted(starts, ends) - 1] = True
        moments = starts[last_start_before_an_end]
        self.starts: Ints = np.searchsorted(moments, starts)
        self.ends: Ints = np.searchsorted(moments, ends)
        self.sizes = sizes
        self.lengths = self.ends - self.starts
        self.count = len(sizes)
        self.sections = len(moments)

        changes = np.zeros(self.sections + 1, dtype=np.int64)
        np.add.at(changes, self.starts, sizes)
        np.subtract.at(changes, self.ends, sizes)
        self.loads: Ints = changes.cumsum()[:-1]
        self.lower_bound = int(self.loads.max())
        # Buffer i is live together with exactly the next later_conflicts[i] buffers among those after it.
        self.later_conflicts: Ints = np.searchsorted(self.starts, self.ends) - np.arange(1, self.count + 1)
        self.conflicts = int(self.later_conflicts.sum())

    def subset(self, members: Ints) -> "Problem":
        """Return the problem of placing only these buffers, given in ascending order."""
        return Problem(self.starts[members], self.ends[members], self.sizes[members])

    def components(self, members: Ints) -> list[Ints]:
        """Split buffers, given in ascending order, into groups that are never live together."""
        reach = np.maximum.accumulate(self.ends[members])
        return np.split(members, np.flatnonzero(self.starts[members][1:] >= reach[:-1]) + 1)

    def height(self, offsets: Ints) -> int:
        """Return the size of the arena that a placement needs."""
        return int((offsets + self.sizes).max())

    def totals(self, per_section: Floats) -> Floats:
        """For each buffer, add up a value over the sections that it covers."""
        running = np.concatenate(([0.0], per_section.cumsum()))
        return running[self.ends] - running[self.starts]

    def peaks(self) -> Ints:
        """For each buffer, return the highest load among the sections that it covers."""
        bounds = np.column_stack((self.starts, self.ends)).ravel()
        return np.maximum.reduceat(np.append(self.loads, 0), bounds)[::2]

    def overflow(self, offsets: Ints, capacity: int) -> Ints:
        """For each section, return how far a placement rises above `capacity`."""
        excess = offsets + self.sizes - capacity
        over = np.flatnonzero(excess > 0)
        result = np.zeros(self.sections, dtype=np.int64)
        for buffer in over[np.argsort(excess[over], kind="stable")].tolist():
            result[self.starts[buffer] : self.ends[buffer]] = excess[buffer]
        return result
