"""A backtracking search for a placement within a given capacity.

Any placement can be lowered until each buffer rests on another or on the floor, so buffers are placed bottom-up:
each decision either puts a buffer at the lowest open level or defers it until something is placed beneath it.
A branch fails once the unplaced buffers of a section no longer fit above the lowest offset open to any of them.
Runs are short, and each restart turns first to the sections that failed before. Giving up proves nothing.
"""

from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optimizer.memory.allocator.problem import UNREACHABLE, Effort, Floats, Ints, Problem

MAX_BUFFERS = 2000
"""The search keeps tables that are quadratic in the number of buffers."""

_FAILURES_PER_RUN = 200
_BLAME_KEPT_PER_RUN = 0.7


class _State(NamedTuple):
    lowest: Ints  # per buffer: the lowest offset still open to it; UNREACHABLE once placed
    resting: Ints  # per buffer: the offset it would get now; UNREACHABLE once placed and while deferred
    room: Ints  # per section: the capacity less the sizes of its unplaced buffers


class _Decision(NamedTuple):
    buffer: int
    level: int
    before: _State
    deferred_for: int  # bit set of the buffers in the failure that forced a deferral; 0 for a placement


class Search:
    """The search on one problem. It keeps its best placement and what it has learnt between runs."""

    def __init__(self, problem: Problem, effort: Effort) -> None:
        self.problem = problem
        self.offsets = np.zeros(problem.count, dtype=np.int64)
        self.height = UNREACHABLE
        self._effort = effort
        self._runs = 0
        self._random = Random(0)
        self._blame = np.zeros(problem.sections)

        sections = np.arange(problem.sections)
        self._covers = (problem.starts[:, None] <= sections) & (sections < problem.ends[:, None])
        self._conflicts = (problem.starts[:, None] < problem.ends) & (problem.starts < problem.ends[:, None])
        np.fill_diagonal(self._conflicts, val=False)
        section_of_member, members = np.nonzero(self._covers.T)
        self._members = np.ascontiguousarray(members)
        self._first_member = np.searchsorted(section_of_member, sections)
        effort.steps += 5 + problem.count**2 // 5000

    def run(self, capacity: int) -> bool:
        """Try once more to fit within `capacity`. On success, `offsets` and `height` hold the placement."""
        problem = self.problem
        priorities = self._next_priorities()
        self._blame *= _BLAME_KEPT_PER_RUN
        offsets = np.zeros(problem.count, dtype=np.int64)
        state: _State | None = _State(offsets.copy(), offsets.copy(), capacity - problem.loads)
        trail: list[_Decision] = []
        decisions = failures = 0
        solved = False
        while state is not None and failures < _FAILURES_PER_RUN:
            decisions += 1
            floors = np.minimum.reduceat(state.lowest[self._members], self._first_member)
            slack = np.where(floors < UNREACHABLE, state.room - floors, UNREACHABLE)
            tightest = slack.argmin()
            if solved := bool(slack[tightest] == UNREACHABLE):
                self.offsets, self.height = offsets, problem.height(offsets)
                break
            level = int(state.resting[state.resting.argmin()])
            if slack[tightest] >= 0 and level < UNREACHABLE:
                buffer = self._choose((state.resting == level).nonzero()[0], slack + capacity / 100, priorities)
                trail.append(_Decision(buffer, level, state, 0))
                offsets[buffer] = level
                state = self._place(state, buffer, level)
                continue
            failures += 1
            stuck = state.lowest < UNREACHABLE
            if slack[tightest] < 0:
                self._blame[tightest] += 1
                stuck &= self._covers[:, tightest]
            state = self._backjump(state, trail, _bit_set(stuck))
        self._effort.steps += 5 + decisions + decisions * len(self._members) // 15_000
        return solved

    def _next_priorities(self) -> Floats:
        """Take turns with length, area and area near the peak; after one round, add noise."""
        problem = self.problem
        self._runs += 1
        priorities = problem.lengths.astype(np.float64)
        if self._runs % 3 != 1:
            priorities *= problem.sizes
        if self._runs % 3 == 0:
            closeness = problem.peaks() / problem.lower_bound
            for _ in range(4):
                closeness *= closeness
            priorities *= closeness
        if self._runs > 3:
            priorities *= np.square([1 + self._random.random() for _ in range(problem.count)])
        return priorities

    def _choose(self, candidates: Ints, slack: Floats, priorities: Floats) -> int:
        """Pick the best candidate for the section that has the least slack and has failed most."""
        if len(candidates) == 1:
            return int(candidates[0])
        covers = self._covers[candidates]
        section = np.where(covers.any(axis=0), slack / (1 + self._blame), np.inf).argmin()
        candidates = candidates[covers[:, section]]
        return int(candidates[priorities[candidates].argmax()])

    def _place(self, state: _State, buffer: int, level: int) -> _State:
        size = self.problem.sizes[buffer]
        lowest, resting, room = state.lowest.copy(), state.resting.copy(), state.room.copy()
        lifted = self._conflicts[buffer] & (lowest <= level + size)
        lowest[lifted] = resting[lifted] = level + size
        lowest[buffer] = resting[buffer] = UNREACHABLE
        room[self.problem.starts[buffer] : self.problem.ends[buffer]] += size
        return _State(lowest, resting, room)

    def _backjump(self, state: _State, trail: list[_Decision], stuck: int) -> _State | None:
        """Undo decisions back to the last placement that lifted a stuck buffer, and defer that buffer instead."""
        while trail:
            buffer, level, before, deferred_for = trail.pop()
            if deferred_for:
                if stuck >> buffer & 1:
                    stuck |= deferred_for
            elif _bit_set(before.lowest != state.lowest) & stuck:
                supports = self._conflicts[buffer] & (before.lowest < UNREACHABLE)
                if supports.any():
                    trail.append(_Decision(buffer, level, before, stuck | 1 << buffer))
                    lowest, resting = before.lowest.copy(), before.resting.copy()
                    lowest[buffer] = max(level + 1, (lowest + self.problem.sizes)[supports].min())
                    resting[buffer] = UNREACHABLE
                    return _State(lowest, resting, before.room)
            state = before
        return None


def _bit_set(mask: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")
