"""Holding the search's estimates against the real planner, on copies of the model."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from optimizer.graph import Graph, Model, Refusal
from optimizer.graph.proto.write import model_to_skeleton
from optimizer.io.load import build_model
from optimizer.memory.liveness import LiveBytes, last_uses
from optimizer.memory.planner import plan_memory
from optimizer.rewrite.apply import apply
from optimizer.runtime.onnxruntime.footprint import runtime_buffers
from optimizer.targets import Target

from ..emit.patch import Tiling, tile_graph
from ..sections.section import sections_ending_at
from ..sections.timeline import Timeline
from .blocker import describe_blocker
from .estimate import TRAFFIC_TIME_PER_BYTE, Estimate
from .paths import Search
from .recompute import EXTRA_MACS, with_recomputation

Tilings: TypeAlias = tuple[Tiling, ...]

_ATTEMPTS = 6
_SLACKS = (1.0, 1.05, 1.2)
_REAL_SHARE = 0.65
"""The share of the planned gain that onnxruntime should see too: half, and a margin for the error of the model."""
_REFINEMENT_TIME = 0.08
"""The share of a run's time that smaller tiles may cost for that; twice as much while the goal is far off."""
_FAR_OFF = 2
_REFINEMENT_NODES = 16_000
"""Bounds the time of the search: no variation is tried once so many nodes have been made."""
_POLISH_NODES = 1_500
"""The same, once onnxruntime gains enough for the budget, though not yet for the lower plan that was reached."""
_CLEAR_GAIN = 0.6
"""A variation that leaves this share of the footprint is varied further at once, and its rivals are not tried."""
_WITHIN_REACH = 1.25
"""A footprint falls with the height of the tiles, and by up to this factor more if their shapes are lucky."""


class Attempt(NamedTuple):
    peak: int
    footprint: int
    tilings: Tilings
    blocker: str = ""


class Fitter:
    def __init__(self, model: Model, target: Target, peak: int, max_tiles: int, gates: bool) -> None:
        self._search = Search(Timeline(model.graph, target), max_tiles)
        self._model = model
        self._target = target
        self._max_tiles = max_tiles
        self._gates = gates
        self._nodes_tried = 0
        self._untiled = Attempt(peak, runtime_footprint(model.graph), ())

    def best(self, budget: int) -> Attempt:
        """The fastest tilings that fit, or else those that come closest."""
        return self._fit(budget) or self._smallest()

    def _fit(self, budget: int) -> Attempt | None:
        """Aim lower for as long as the planner finds the estimate too hopeful."""
        aim, tried = budget, set[Tilings]()
        while len(tried) < _ATTEMPTS and aim and (tilings := self._search.fastest(aim)) is not None:
            if tilings in tried:
                aim = aim * 19 // 20
                continue
            tried.add(tilings)
            attempt = self._try(tilings) if tilings else self._untiled
            if attempt.peak <= budget:
                return self._refined(attempt, budget) if self._target.memory.policy == "cpu" else attempt
            aim = min(aim * budget // attempt.peak, aim * 49 // 50)
        return None

    def _smallest(self) -> Attempt:
        """The best of a few tilings around the least budget that the search expects to meet."""
        floor = self._search.least_budget()
        blocker = describe_blocker(self._search.timeline, floor.stuck_at, floor.missed, floor.met, self._max_tiles)
        best, tried = self._untiled, set()
        self._nodes_tried = 0  # whatever budget was missed before, the least is the same
        for slack in _SLACKS:
            if best.tilings and self._nodes_tried > _REFINEMENT_NODES:
                break
            aim = int(floor.met * slack)
            if aim < best.peak and (tilings := self._search.fastest(aim)) and tilings not in tried:
                tried.add(tilings)
                best = min(best, self._try(tilings), key=lambda attempt: attempt.peak)
        return best._replace(blocker=blocker)

    def _refined(self, coarse: Attempt, budget: int) -> Attempt:
        """Tiles that just fit the plan can gain little in onnxruntime. Vary them for as long as that is cheap."""
        timeline = self._search.timeline
        macs = sum(map(timeline.macs, timeline.nodes))
        work = macs + TRAFFIC_TIME_PER_BYTE * sum(timeline.size(v) for node in timeline.nodes for v in node.outputs)
        coarse_time = _time(coarse.tilings)
        attempts, seen, best = [coarse], {coarse.tilings}, coarse

        def is_cheap(tilings: Tilings) -> bool:
            time_limit = coarse_time + _REFINEMENT_TIME * work * (2 if self._excess(best, budget) > _FAR_OFF else 1)
            extra_macs = (Estimate(section, recomputed).extra_macs(pitch) for section, pitch, recomputed in tilings)
            return _time(tilings) <= time_limit and sum(extra_macs) <= EXTRA_MACS * macs

        for _ in range(_ATTEMPTS):
            for tilings in self._variations(best, budget, is_cheap):
                if self._excess(attempts[-1], attempts[-1].peak) <= 1:
                    return attempts[-1]
                is_good = any(self._excess(attempt, budget) <= 1 for attempt in attempts)
                if self._nodes_tried > (_POLISH_NODES if is_good else _REFINEMENT_NODES):
                    break
                is_new = tilings not in seen
                seen.add(tilings)
                if is_new and is_cheap(tilings) and (attempt := self._try(tilings)).peak <= budget:
                    attempts.append(attempt)
                    if attempt.footprint <= _CLEAR_GAIN * best.footprint and self._excess(attempt, budget) > 1:
                        break
            lowest = min(attempts, key=lambda attempt: attempt.footprint)
            # Smaller tiles lower the plan too, so the goal can recede; a clear gain for the budget is then enough.
            if lowest.footprint > 0.95 * best.footprint or self._excess(lowest, budget) <= 1 / _FAR_OFF:
                break
            best = lowest
        good = [attempt for attempt in attempts if self._excess(attempt, budget) <= 1]
        return min(good, key=lambda attempt: _time(attempt.tilings), default=best)

    def _variations(self, attempt: Attempt, budget: int, is_cheap: Callable[[Tilings], bool]) -> Iterator[Tilings]:
        """Smaller tiles; no recomputation, which gives each layer's tiles another shape; and more sections."""
        timeline = self._search.timeline
        tiled_macs = sum(timeline.macs(node) for tiling in attempt.tilings for node in tiling.section.cuts)
        share = EXTRA_MACS * sum(map(timeline.macs, timeline.nodes)) / max(tiled_macs, 1)
        halved = tuple(self._finer(tiling, Fraction(1, 2), share) for tiling in attempt.tilings)
        excess, can_halve = self._excess(attempt, budget), halved != attempt.tilings and is_cheap(halved)
        for scale in (Fraction(1), Fraction(3, 4)):
            if excess > _FAR_OFF or (can_halve and excess * scale > _WITHIN_REACH):
                continue
            finer = tuple(self._finer(tiling, scale, share) for tiling in attempt.tilings)
            yield finer
            recomputed = sum(len(each.recomputed) for each in finer)
            if scale == 1 and 8 * recomputed > sum(len(each.section.cuts) for each in finer):
                yield tuple(Tiling(each.section, each.pitch) for each in finer)
        yield halved
        if len(attempt.tilings) > 1 and (tilings := self._search.fastest(attempt.peak * 3 // 4)):
            added = [new for new in tilings if not any(new.section.overlaps(old.section) for old in attempt.tilings)]
            yield tuple(sorted((*attempt.tilings, *added), key=lambda tiling: tiling.section.start))
            yield tilings

    def _excess(self, attempt: Attempt, peak: int) -> float:
        """By what factor the footprint is over that which a plan of `peak` bytes promises."""
        return _REAL_SHARE * (attempt.footprint * self._untiled.peak) / max(self._untiled.footprint * peak, 1)

    def _finer(self, tiling: Tiling, scale: Fraction, share: float) -> Tiling:
        plain = Estimate(tiling.section)
        pitch = plain.round_pitch(tiling.pitch * scale)
        if pitch is None or pitch * self._max_tiles < 1:
            return tiling
        # A first step of full height can share its shapes with the last one, and then holds their buffers throughout.
        rows = tiling.section.coarsest_rows
        heights = range(int(pitch * rows), math.ceil(pitch * rows * 7 / 8) - 1, -1)
        nearby = [Fraction(height, rows) for height in heights]
        pitch = min(nearby[:16], key=lambda each: (1 + plain.lead - 1e-9) % each / each, default=pitch)
        recomputed = tiling.recomputed and with_recomputation(plain, pitch, share).recomputed
        return Tiling(tiling.section, pitch, recomputed)

    def _try(self, tilings: Tilings) -> Attempt:
        """The greedy allocator's arena is quick to find, and the full planner never does worse."""
        copy = copy_model(self._model)
        try:
            apply(tile_graph(copy.graph, moved_to(Timeline(copy.graph, self._target), tilings), self._gates), "attempt")
        except Refusal:  # the opset lacks something that these tiles need
            return self._untiled
        self._nodes_tried += len(copy.graph.members)
        return Attempt(plan_memory(copy, self._target, steps=0).peak_bytes, runtime_footprint(copy.graph), tilings)


def runtime_footprint(graph: Graph) -> int:
    buffers = runtime_buffers(graph, last_uses(node.reads() for node in graph.nodes))
    return LiveBytes(3 * len(graph.nodes) + 1, buffers).peak()


def _time(tilings: Tilings) -> float:
    return sum(Estimate(section, recomputed).time(pitch) for section, pitch, recomputed in tilings)


def copy_model(model: Model) -> Model:
    return build_model(model_to_skeleton(model))


def moved_to(timeline: Timeline, tilings: Tilings) -> list[Tiling]:
    """The same tilings in a copy of their graph, which may start with more Constant nodes, or fewer."""
    moved = []
    for old, pitch, recomputed in tilings:
        shift = len(timeline.nodes) - len(old.timeline.nodes)
        (section,) = sections_ending_at(timeline, old.stop + shift, old.variant, [old.start + shift])
        copies = dict(zip(old.cuts, section.cuts, strict=True))
        moved.append(Tiling(section, pitch, frozenset(copies[node] for node in recomputed)))
    return moved
