"""Timing loaded models in turns, so that the machine's drift meets all of them alike."""

import time
from collections.abc import Callable, Sequence
from statistics import median

_TURN_SECONDS = 0.04
"""Long enough that most runs of a quick model find the caches warm."""
_FEWEST_ROUNDS = 5

Turns = list[list[float]]
"""The seconds of each run in each of a model's turns."""


def take_turns(timers: Sequence[Callable[[float], list[float]]], seconds: float) -> list[Turns]:
    """A timer runs its model for about the seconds that it is given. `seconds` is for all of them together."""
    turns: list[Turns] = [[] for _ in timers]
    order = list(zip(timers, turns, strict=True))
    deadline = time.perf_counter() + seconds
    while len(turns[0]) < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for timer, own in order:
            own.append(timer(_TURN_SECONDS))
        order.reverse()
    return turns


def ratios(turns: Turns, base: Turns) -> list[float]:
    """How many times as long as another model one took, in each round."""
    return [median(own) / median(other) for own, other in zip(turns, base, strict=True)]
