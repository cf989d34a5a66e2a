"""Which taps of a ConvTranspose reach which outputs. An output's phase is its position's remainder by the stride."""

import math
from typing import NamedTuple

import numpy as np

from optimizer.graph import Array
from optimizer.graph.windows import Window

NO_TAP = -1


class Phases(NamedTuple):
    """Phases of one axis that a single Conv computes."""

    window: Window
    phases: list[int]
    taps: Array
    """For each of them and each place in the new kernel, the old tap or `NO_TAP`."""


class Axis(NamedTuple):
    parts: list[Phases]
    """A phase that no tap reaches may be in none."""
    crop: tuple[int, int]
    """How much too long the interleaved result is, at its beginning and at its end."""


def plan_axis(old: Window, allows_zeros: bool) -> Axis:
    """Phases share a Conv if their taps read the same inputs, or else with weights of 0 if those are allowed."""
    # Leaving a part of the padding to the final crop can line the phases up.
    exact = min((_plan(old, cropped, False) for cropped in (0, old.begin % old.stride)), key=lambda x: len(x.parts))
    is_whole = len(exact.parts[0].phases) == old.stride
    return _plan(old, 0, True) if allows_zeros and not is_whole else exact


def _plan(old: Window, cropped: int, is_joined: bool) -> Axis:
    """Tap t adds input i to output `i * stride + t * dilation - begin`: its phase, and a whole number of steps on."""
    begin = old.begin - cropped
    taps: dict[int, dict[int, int]] = {phase: {} for phase in range(old.stride)} if is_joined else {}
    for tap in range(old.kernel):
        step, phase = divmod(tap * old.dilation - begin, old.stride)
        taps.setdefault(phase, {})[step] = tap
    every_step = frozenset(step for steps in taps.values() for step in steps)
    groups: dict[frozenset[int], list[int]] = {}
    for phase in sorted(taps):
        groups.setdefault(every_step if is_joined else frozenset(taps[phase]), []).append(phase)
    # What the first input alone would yield; each further input adds one step.
    first_length = old.span + old.output_padding - begin - old.end
    reach = (first_length - 1) // old.stride
    # Where a pad would be negative the result is cropped, since cropping a short input could leave nothing of it.
    lead, trail = max(-min(map(max, groups)), 0), max(max(map(min, groups)) - reach, 0)
    parts = []
    for steps, phases in groups.items():
        first, last = min(steps), max(steps)
        dilation = math.gcd(*(last - step for step in steps)) or 1
        places = range(last, first - 1, -dilation)
        window = Window(len(places), dilation=dilation, begin=last + lead, end=reach - first + trail)
        table = [[taps[phase].get(step, NO_TAP) for step in places] for phase in phases]
        parts.append(Phases(window, phases, np.array(table)))
    return Axis(parts, (lead * old.stride + cropped, trail * old.stride + -first_length % old.stride))
