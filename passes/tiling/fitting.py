"""Holding the search's estimates against the real planner, on copies of the model."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from optimizer.errors import Refusal
from optimizer.graph import Model
from optimizer.graph.to_proto import model_to_skeleton
from optimizer.io.load import build_model
from optimizer.memory.plan import plan_memory
from optimizer.rewrite.apply import apply
from optimizer.targets import Target
from passes.tiling.blocker import describe_blocker
from passes.tiling.emit import Tiling, tile_graph
from passes.tiling.estimate import TRAFFIC_TIME_PER_BYTE, Estimate
from passes.tiling.footprint import runtime_footprint
from passes.tiling.recompute import EXTRA_MACS, with_recomputation
from passes.tiling.region import regions_ending_at
from passes.tiling.search import Search
from passes.tiling.timeline import Timeline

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


class Trial(NamedTuple):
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
        self._untiled = Trial(peak, runtime_footprint(model.graph), ())

    def best(self, budget: int) -> Trial:
        """The fastest tilings that fit, or else those that come closest."""
        return self._fit(budget) or self._smallest()

    def _fit(self, budget: int) -> Trial | None:
        """Aim lower for as long as the planner finds the estimate too hopeful."""
        aim, tried = budget, set[Tilings]()
        while len(tried) < _ATTEMPTS and aim and (tilings := self._search.fastest(aim)) is not None:
            if tilings in tried:
                aim = aim * 19 // 20
                continue
            tried.add(tilings)
            trial = self._try(tilings) if tilings else self._untiled
            if trial.peak <= budget:
                return self._refined(trial, budget) if self._target.memory.policy == "cpu" else trial
            aim = min(aim * budget // trial.peak, aim * 49 // 50)
        return None

    def _smallest(self) -> Trial:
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
                best = min(best, self._try(tilings), key=lambda trial: trial.peak)
        return best._replace(blocker=blocker)

    def _refined(self, coarse: Trial, budget: int) -> Trial:
        """Tiles that just fit the plan can gain little in onnxruntime. Vary them for as long as that is cheap."""
        timeline = self._search.timeline
        macs = sum(map(timeline.macs, timeline.nodes))
        work = macs + TRAFFIC_TIME_PER_BYTE * sum(timeline.size(v) for node in timeline.nodes for v in node.outputs)
        coarse_time = _time(coarse.tilings)
        trials, seen, best = [coarse], {coarse.tilings}, coarse

        def is_cheap(tilings: Tilings) -> bool:
            time_limit = coarse_time + _REFINEMENT_TIME * work * (2 if self._excess(best, budget) > _FAR_OFF else 1)
            return _time(tilings) <= time_limit and _extra_macs(tilings) <= EXTRA_MACS * macs

        for _ in range(_ATTEMPTS):
            for tilings in self._variations(best, budget, is_cheap):
                if self._excess(trials[-1], trials[-1].peak) <= 1:
                    return trials[-1]
                is_good = any(self._excess(trial, budget) <= 1 for trial in trials)
                if self._nodes_tried > (_POLISH_NODES if is_good else _REFINEMENT_NODES):
                    break
                is_new = tilings not in seen
                seen.add(tilings)
                if is_new and is_cheap(tilings) and (trial := self._try(tilings)).peak <= budget:
                    trials.append(trial)
                    if trial.footprint <= _CLEAR_GAIN * best.footprint and self._excess(trial, budget) > 1:
                        break
            lowest = min(trials, key=lambda trial: trial.footprint)
            # Smaller tiles lower the plan too, so the goal can recede; a clear gain for the budget is then enough.
            if lowest.footprint > 0.95 * best.footprint or self._excess(lowest, budget) <= 1 / _FAR_OFF:
                break
            best = lowest
        good = [trial for trial in trials if self._excess(trial, budget) <= 1]
        return min(good, key=lambda trial: _time(trial.tilings), default=best)

    def _variations(self, trial: Trial, budget: int, is_cheap: Callable[[Tilings], bool]) -> Iterator[Tilings]:
        """Smaller tiles; no recomputation, which gives each layer's tiles another shape; and more regions."""
        timeline = self._search.timeline
        tiled_macs = sum(timeline.macs(node) for tiling in trial.tilings for node in tiling.region.cuts)
        share = EXTRA_MACS * sum(map(timeline.macs, timeline.nodes)) / max(tiled_macs, 1)
        halved = tuple(self._finer(tiling, Fraction(1, 2), share) for tiling in trial.tilings)
        excess, can_halve = self._excess(trial, budget), halved != trial.tilings and is_cheap(halved)
        for scale in (Fraction(1), Fraction(3, 4)):
            if excess > _FAR_OFF or (can_halve and excess * scale > _WITHIN_REACH):
                continue
            finer = tuple(self._finer(tiling, scale, share) for tiling in trial.tilings)
            yield finer
            if scale == 1 and 8 * sum(len(each.recomputed) for each in finer) > sum(
                len(each.region.cuts) for each in finer
            ):
                yield tuple(Tiling(each.region, each.pitch) for each in finer)
        yield halved
        if len(trial.tilings) > 1 and (tilings := self._search.fastest(trial.peak * 3 // 4)):
            added = [new for new in tilings if not any(new.region.overlaps(old.region) for old in trial.tilings)]
            yield tuple(sorted((*trial.tilings, *added), key=lambda tiling: tiling.region.start))
            yield tilings

    def _excess(self, trial: Trial, peak: int) -> float:
        """By what factor the footprint is over that which a plan of `peak` bytes promises."""
        return _REAL_SHARE * (trial.footprint * self._untiled.peak) / max(self._untiled.footprint * peak, 1)

    def _finer(self, tiling: Tiling, scale: Fraction, share: float) -> Tiling:
        plain = Estimate(tiling.region)
        pitch = plain.round_pitch(tiling.pitch * scale)
        if pitch is None or pitch * self._max_tiles < 1:
            return tiling
        # A first step of full height can share its shapes with the last one, and then holds their buffers throughout.
        rows = tiling.region.coarsest_rows
        nearby = [
            Fraction(height, rows) for height in range(int(pitch * rows), math.ceil(pitch * rows * 7 / 8) - 1, -1)
        ]
        pitch = min(nearby[:16], key=lambda each: (1 + plain.lead - 1e-9) % each / each, default=pitch)
        recomputed = tiling.recomputed and with_recomputation(plain, pitch, share).recomputed
        return Tiling(tiling.region, pitch, recomputed)

    def _try(self, tilings: Tilings) -> Trial:
        """The greedy allocator's arena is quick to find, and the full planner never does worse."""
        copy = copy_model(self._model)
        try:
            apply(tile_graph(copy.graph, moved_to(Timeline(copy.graph, self._target), tilings), self._gates), "trial")
        except Refusal:  # the opset lacks something that these tiles need
            return self._untiled
        self._nodes_tried += len(copy.graph.members)
        return Trial(plan_memory(copy, self._target, steps=0).peak_bytes, runtime_footprint(copy.graph), tilings)


def _time(tilings: Tilings) -> float:
    return sum(Estimate(region, recomputed).time(pitch) for region, pitch, recomputed in tilings)


def _extra_macs(tilings: Tilings) -> float:
    return sum(Estimate(region, recomputed).extra_macs(pitch) for region, pitch, recomputed in tilings)


def copy_model(model: Model) -> Model:
    return build_model(model_to_skeleton(model))


def moved_to(timeline: Timeline, tilings: Tilings) -> list[Tiling]:
    """The same tilings in a copy of their graph, which may start with more Constant nodes, or fewer."""
    moved = []
    for old, pitch, recomputed in tilings:
        shift = len(timeline.nodes) - len(old.timeline.nodes)
        (region,) = regions_ending_at(timeline, old.stop + shift, old.variant, [old.start + shift])
        copies = dict(zip(old.cuts, region.cuts, strict=True))
        moved.append(Tiling(region, pitch, frozenset(copies[node] for node in recomputed)))
    return moved
