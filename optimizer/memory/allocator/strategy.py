"""Which placers run on an allocation problem, in which order, and for how long."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from optimizer.memory.allocator.greedy import best_fit_in_time, first_fit
from optimizer.memory.allocator.problem import Effort, Ints, Problem
from optimizer.memory.allocator.search import MAX_BUFFERS, Search
from optimizer.memory.allocator.skyline import skyline_passes

# Gaps are the share by which the arena exceeds the lower bound.
_CLOSE_GAP = 0.01
_FAIR_GAP = 0.02
_WIDE_GAP = 0.04

_SMALL_PROBLEM = 500  # buffers; only problems up to this size may use all the steps
_STEPS_TO_CLOSE_ANY_GAP = 2000
_SPARSE_CONFLICTS_PER_BUFFER = 25
_CHEAP_CONFLICTS = 200_000
_MAX_CONFLICTS = 2_000_000
_SKYLINE_PASSES = 8
_RUNS_PER_CAPACITY = 3
_CROWDED_LOAD = 0.85

# Where the search aims in turn, in percent of the gap. The bound itself prunes most, so it is often the easiest.
_AIMS = (0, 25, 50, 0, 75, 10, 0, 90)


def place(problem: Problem, steps: int) -> Ints:
    """Return the offsets of the lowest placement that is found within about `steps` steps."""
    # Buffers that are always live lose nothing by lying at the bottom, and they would tie all the others together.
    permanent = problem.lengths == problem.sections
    stacked = problem.sizes * permanent
    offsets: Ints = stacked.cumsum() - stacked
    if len(others := np.flatnonzero(~permanent)):
        offsets[others] = stacked.sum() + _Strategy(problem.subset(others), steps).solve()
    return offsets


class _Strategy:
    """The best placement so far, and the attempts to improve on it."""

    def __init__(self, problem: Problem, steps: int) -> None:
        self._problem = problem
        self._steps = steps
        self._effort = Effort()
        self._sparse = problem.conflicts <= max(_SPARSE_CONFLICTS_PER_BUFFER * problem.count, _CHEAP_CONFLICTS)
        self._offsets: Ints = problem.sizes.cumsum() - problem.sizes
        self._height = problem.height(self._offsets)

    def solve(self) -> Ints:
        for offsets in self._greedy_placements():
            self._keep_if_lower(offsets)
            if self._gap() <= _CLOSE_GAP and not self._worth_going_on():
                return self._offsets
        self._effort.steps = 0
        improvements = self._improvements()
        while self._worth_going_on() and (improvement := next(improvements, None)) is not None:
            self._keep_if_lower(improvement)
        return self._offsets

    def _keep_if_lower(self, offsets: Ints) -> None:
        if (height := self._problem.height(offsets)) < self._height:
            self._offsets, self._height = offsets, height

    def _gap(self) -> float:
        return (self._height - self._problem.lower_bound) / self._problem.lower_bound

    def _worth_going_on(self) -> bool:
        """Allow more steps for a wide gap, and for a large problem only what a few passes over it take."""
        gap, buffers = self._gap(), self._problem.count
        allowed: float = _STEPS_TO_CLOSE_ANY_GAP
        if gap > _CLOSE_GAP:
            share = min(1, gap / _WIDE_GAP) * min(1, _SMALL_PROBLEM / buffers)
            allowed = max(allowed, self._steps * share * share, buffers * (3 if gap > _FAIR_GAP else 0.5))
        return gap > 0 and self._effort.steps < min(allowed, self._steps)

    def _greedy_placements(self) -> Iterator[Ints]:
        problem, effort = self._problem, self._effort
        if self._sparse:
            yield first_fit(problem, np.argsort(-problem.sizes, kind="stable"), effort)
            yield first_fit(problem, np.lexsort((-problem.lengths, -problem.peaks())), effort)
        else:
            yield best_fit_in_time(problem, effort, backwards=False)
            yield best_fit_in_time(problem, effort, backwards=True)

    def _improvements(self) -> Iterator[Ints]:
        """Search first where few buffers are live at once; where many are, skyline passes achieve more per step."""
        problem = self._problem
        passes = skyline_passes(problem, self._effort)
        if not self._sparse:
            for _ in range(_SKYLINE_PASSES):
                yield next(passes)
        if self._sparse or problem.conflicts <= _MAX_CONFLICTS:
            core = _Core(problem, self._effort)
            for turn in count():
                if not core.searchable:
                    break
                aim = problem.lower_bound + (self._height - problem.lower_bound) * _AIMS[turn % len(_AIMS)] // 100
                offsets = core.attempt(aim)
                yield self._offsets if offsets is None else offsets
                if offsets is None and turn < 2 * _SKYLINE_PASSES:
                    yield next(passes)
        yield from passes


class _Core:
    """The buffers that are live in crowded sections. Only they are searched; the others fill the gaps afterwards.

    A section becomes crowded too when that filling overflows in it.
    """

    def __init__(self, problem: Problem, effort: Effort) -> None:
        self._problem = problem
        self._effort = effort
        self._crowded = problem.loads >= _CROWDED_LOAD * problem.lower_bound
        self._searches: dict[bytes, Search] = {}
        self._regroup()

    @property
    def searchable(self) -> bool:
        return all(len(members) <= MAX_BUFFERS for members in self._groups)

    def attempt(self, capacity: int) -> Ints | None:
        """Place all buffers, or return None if the core could not be fitted within `capacity` this time."""
        problem = self._problem
        levels = np.full(problem.count, capacity, dtype=np.int64)
        for members in self._groups:
            key = members.tobytes()
            if key not in self._searches:
                self._searches[key] = Search(problem.subset(members), self._effort)
            search = self._searches[key]
            if search.height > capacity and not any(search.run(capacity) for _ in range(_RUNS_PER_CAPACITY)):
                return None
            levels[members] = search.offsets
        # Taken from the bottom up, no buffer of the core lands higher than the search put it.
        offsets = first_fit(problem, np.lexsort((-problem.sizes, levels)), self._effort)
        self._crowded |= problem.overflow(offsets, capacity) > 0
        self._regroup()
        return offsets

    def _regroup(self) -> None:
        problem = self._problem
        core = np.flatnonzero(problem.totals(self._crowded.astype(np.float64)))
        if problem.count <= _SMALL_PROBLEM and 2 * len(core) > problem.count:
            # Little is saved by leaving out the rest, and each change of the core discards what was learnt.
            core = np.arange(problem.count)
        self._groups = problem.components(core)
        keys = (members.tobytes() for members in self._groups)
        self._searches = {key: self._searches[key] for key in keys if key in self._searches}
