"""Choosing the sections to tile: a shortest path along the node order, whose edges are single nodes and sections."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from optimizer.graph import Node
from optimizer.graph.operands import fixed_shape
from optimizer.ops.cuts import Cut

from ..emit.patch import Tiling
from ..sections.section import sections_ending_at
from ..sections.timeline import Timeline, works_in_place
from .candidate import Candidate, InPieces

MAX_SECTION = 500
"""The most nodes in one section, which keeps the search linear in the depth of the graph."""
LONG_SECTION = 128
"""A section of more nodes has to pay: it ends where less is alive than at the last few borders."""
_RECENT_BORDERS = 8
_PLATEAU = 32
"""The nodes between two borders where the memory stays level."""
_NEAR_STARTS = 3
_FAR_STARTS = 8
_STATES = 4
"""How many paths are kept at each position. They differ in which values are still in pieces."""


class _Path(NamedTuple):
    time: float
    tilings: tuple[Tiling, ...]


_Paths: TypeAlias = dict[InPieces, _Path]


class Floor(NamedTuple):
    """Two budgets within half a percent of each other, of which one can be met."""

    met: int
    missed: int
    stuck_at: int
    """As far as any path got with the budget that was missed."""


class Search:
    def __init__(self, timeline: Timeline, max_tiles: int) -> None:
        self.timeline = timeline
        self._max_tiles = max_tiles
        self._borders = _borders(timeline)
        self._descents = _descents(timeline, self._borders)
        self._candidates: dict[tuple[int, int], dict[int, Candidate | None]] = {}

    def fastest(self, budget: int) -> tuple[Tiling, ...] | None:
        """The tilings that are expected to fit the budget with the least loss of speed."""
        whole_paths = self._run(budget, tuned=True)[-1].values()
        return min(whole_paths, key=lambda path: path.time).tilings if whole_paths else None

    def least_budget(self) -> Floor:
        low, high = 0, self.timeline.peak
        stuck_at = self.timeline.during.index(high) if high else 0
        while high - low > max(high // 200, 1):
            middle = max((low + high) // 2 if low else high // 4, 1)
            if (paths := self._run(middle, tuned=False))[-1]:
                high = middle
            else:
                low, stuck_at = middle, max(position for position, found in enumerate(paths) if found)
        return Floor(high, low, stuck_at)

    def _run(self, budget: int, tuned: bool) -> list[_Paths]:
        """The fastest paths that reach each position within the budget."""
        timeline = self.timeline
        paths: list[_Paths] = [{frozenset(): _Path(0, ())}]
        starts: list[int] = []
        lowest = 0
        for position, node in enumerate(timeline.nodes):
            if paths[position] and position in self._borders:
                starts.append(position)
            if starts and starts[0] <= position - MAX_SECTION:
                del starts[0]
            arriving: _Paths = {}
            for in_pieces, path in paths[position].items():
                joined = {each for each in in_pieces if each[0] in node.reads()}
                join = max((timeline.held(value) for value, _ in joined), default=0)
                if max(timeline.during[position], timeline.before[position] + join) <= budget:
                    _offer(arriving, in_pieces - joined, path)
            stop = position + 1
            if frozenset() not in arriving:
                lowest = budget + 1
            # Once a path arrives with everything whole, a longer section pays only if it leaves less behind,
            # or leaves so much that the next section has to be able to free it piece by piece.
            pays = timeline.before[stop] < lowest or budget // 2 < timeline.before[stop] <= budget
            if starts and stop in self._borders and pays:
                lowest = min(lowest, timeline.before[stop])
                for candidate in self._ending_at(stop, self._promising(starts, stop)):
                    _extend(paths[candidate.section.start], candidate, arriving, budget, tuned)
            paths.append(dict(sorted(arriving.items(), key=lambda item: item[1].time)[:_STATES]))
        return paths

    def _promising(self, starts: list[int], stop: int) -> list[int]:
        """The last few starts, and a few earlier ones at which less is alive than at any later one."""
        chosen = starts[-_NEAR_STARTS:]
        lowest = min(self.timeline.before[start] for start in chosen)
        for start in reversed(starts[:-_NEAR_STARTS]):
            if stop - start > LONG_SECTION and stop not in self._descents:
                break
            if self.timeline.before[start] < lowest:
                chosen.append(start)
                lowest = self.timeline.before[start]
        return sorted(chosen[:_NEAR_STARTS] + chosen[_NEAR_STARTS:][-_FAR_STARTS:])

    def _ending_at(self, stop: int, starts: list[int]) -> Iterator[Candidate]:
        last = self.timeline.nodes[stop - 1]
        for variant, cut in enumerate(self.timeline.cuts(last)):
            if cuts_columns(last, cut):
                continue
            known = self._candidates.setdefault((stop, variant), {})
            if missing := {start for start in starts if start not in known}:
                known.update(dict.fromkeys(missing))
                for section in sections_ending_at(self.timeline, stop, variant, missing):
                    known[section.start] = Candidate(section, self._max_tiles)
            yield from filter(None, (known[start] for start in starts))


def _extend(leaving: _Paths, candidate: Candidate, arriving: _Paths, budget: int, tuned: bool) -> None:
    for in_pieces, path in leaving.items():
        after = candidate.in_pieces_after(in_pieces)
        may_win = after not in arriving or (tuned and path.time < arriving[after].time)
        if may_win and (pitch := candidate.coarsest(budget, in_pieces)) is not None:
            estimate, pitch = candidate.fastest(budget, in_pieces, pitch) if tuned else (candidate.plain, pitch)
            tiling = Tiling(candidate.section, pitch, estimate.recomputed)
            _offer(arriving, after, _Path(path.time + estimate.time(pitch), (*path.tilings, tiling)))


def _offer(paths: _Paths, in_pieces: InPieces, path: _Path) -> None:
    if in_pieces not in paths or path.time < paths[in_pieces].time:
        paths[in_pieces] = path


def cuts_columns(node: Node, cut: Cut) -> bool:
    """Whether the cut is along the width of an image that has enough rows. Rows do the same with cheaper copies."""
    position, reach = next(iter(cut.inputs.items()))
    shape = fixed_shape(node.input(position))
    return len(shape) >= 4 and reach.axis == len(shape) - 1 and shape[-1] <= 4 * shape[-2]


def _borders(timeline: Timeline) -> set[int]:
    """Where sections may begin and end: where little is alive, and around nodes that no section can run through."""
    nodes, before = timeline.nodes, timeline.before
    barriers = {
        position + side
        for position, node in enumerate(nodes)
        if not timeline.cuts(node) or timeline.size(node.output) * 8 < timeline.size(node.input())
        for side in (0, 1)
    }
    # An activation stays with the node before it, since runtimes fuse the two.
    free = [p for p, node in enumerate(nodes) if p == 0 or not works_in_place(node) or before[p + 1] > before[p]]
    free.append(len(nodes))
    valleys = {
        position
        for earlier, position, later in zip(free, free[1:], free[2:], strict=False)
        if before[position] < max(before[earlier], *before[position + 1 : later + 1])
    }
    borders = {0, len(nodes), *barriers, *valleys}
    last = 0
    for position in free:
        if position in borders or position - last >= _PLATEAU:
            borders.add(last := position)
    return borders


def _descents(timeline: Timeline, borders: set[int]) -> set[int]:
    ordered = sorted(borders)
    alive = [timeline.before[border] for border in ordered]
    return {
        border
        for index, border in enumerate(ordered)
        if all(alive[index] < earlier for earlier in alive[max(index - _RECENT_BORDERS, 1) : index])
    }
