"""A section that the search considers: the memory that it needs around its tiles, and the tiles that fit."""

from fractions import Fraction
from functools import cache, cached_property
from typing import TypeAlias

from optimizer.graph import Value

from ..sections.section import Section
from ..sections.timeline import is_outermost
from .estimate import Estimate
from .recompute import with_recomputation

InPieces: TypeAlias = frozenset[tuple[Value, int]]
"""The results of earlier sections that are yet to be joined, and the axis of each."""


class Candidate:
    def __init__(self, section: Section, max_tiles: int) -> None:
        self.section = section
        self._max_tiles = max_tiles
        self._with_recomputation = cache(with_recomputation)
        self._loads = cache(Estimate.loads)

    @cached_property
    def plain(self) -> Estimate:
        return Estimate(self.section)

    def in_pieces_after(self, in_pieces: InPieces) -> InPieces:
        section, timeline = self.section, self.section.timeline
        old = {each for each in in_pieces if timeline.last_use[each[0]] >= section.stop and self._takes_pieces(*each)}
        new = {
            (value, cut.axis)
            for value, cut in section.exits.items()
            if cut.axis is not None and timeline.held(value) and not is_outermost(value, cut.axis)
        }
        return frozenset(old | new)

    def coarsest(self, budget: int, in_pieces: InPieces) -> Fraction | None:
        """The largest pitch that fits without recomputation."""
        return self._coarsest(self.plain, budget, in_pieces) if self._around(in_pieces)[0] <= budget else None

    def fastest(self, budget: int, in_pieces: InPieces, pitch: Fraction) -> tuple[Estimate, Fraction]:
        """Improve on the plain tiling at `pitch`. Recomputation saves copies, so it may allow larger tiles too."""
        guess = self.plain.round_pitch(min(pitch * 2, Fraction(3, 4))) or pitch
        while self.plain.kept_rows:
            estimate = self._with_recomputation(self.plain, guess)
            fitting = self._coarsest(estimate, budget, in_pieces)
            if fitting is None or estimate is self.plain:
                break
            if fitting >= guess:
                return min((self.plain, pitch), (estimate, fitting), key=lambda option: option[0].time(option[1]))
            guess = fitting
        return self.plain, pitch

    def _coarsest(self, estimate: Estimate, budget: int, in_pieces: InPieces) -> Fraction | None:
        _, held, streamed = self._around(in_pieces)
        limit = 0.5 + estimate.lead / 2 + 1 / min(cut.size for cut in self.section.cuts.values())
        for fixed, scaled in self._loads(estimate, streamed):
            if held + fixed > budget:
                return None
            limit = min(limit, (budget - held - fixed) / scaled) if scaled else limit
        pitch = estimate.round_pitch(Fraction(min(limit, 0.75))) if limit > 0 else None
        return pitch if pitch is not None and pitch * self._max_tiles >= 1 else None

    def _takes_pieces(self, value: Value, axis: int) -> bool:
        return self.section.wanted.get(value, axis) == axis

    def _around(self, in_pieces: InPieces) -> tuple[int, int, frozenset[Value]]:
        """The peak before and after the steps, the bytes held during them, and the sources that come in pieces."""
        section, timeline = self.section, self.section.timeline
        hoisted_peak, alive = self._hoisting
        joined = [timeline.held(value) for value, axis in in_pieces if not self._takes_pieces(value, axis)]
        streamed = frozenset(v for v, axis in in_pieces if v in section.reads and self._takes_pieces(v, axis))
        used_up = sum(timeline.held(value) for value in streamed if timeline.last_use[value] < section.stop)
        held = alive - used_up + max(used_up, self._finished_bytes)
        return max(hoisted_peak + max(joined, default=0), held), held, streamed

    @cached_property
    def _hoisting(self) -> tuple[int, int]:
        """The peak while the hoisted nodes run, and the bytes that are alive after them."""
        section, timeline = self.section, self.section.timeline
        alive = timeline.before[section.start]
        if not section.hoisted:
            return alive, alive
        touched = (value for node in section.hoisted for value in (*node.reads(), *node.outputs))
        last_use = {value: timeline.last_use[value] for value in touched if value in timeline.last_use}
        last_use.update((value, section.stop) for node in section.cuts for value in node.reads())
        before, during = timeline.loads(section.hoisted, alive, last_use)
        return max(during), before[-1]

    @cached_property
    def _finished_bytes(self) -> int:
        timeline, exits = self.section.timeline, self.section.exits
        return sum(
            timeline.size(value) for value, cut in exits.items() if not timeline.is_written_in_place(value, cut.axis)
        )
