"""Guesses at inputs that are arguments of an op, such as a shape, axes or scales, and take few valid values."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optimizer.graph import Array

MAX_ARGUMENT_ELEMENTS = 8


def guessed_arguments(
    arguments: Mapping[str, Array], outputs: Sequence[tuple[int, ...]], rng: np.random.Generator
) -> Iterator[dict[str, Array]]:
    """Other values for all of them, without end. `outputs` are the declared shapes, which a shape often spells out."""
    pools = {name: _likely(fed.size, outputs) for name, fed in arguments.items()}

    def pick(name: str, turn: int) -> Array:
        pool, like = pools[name], arguments[name]
        index = turn if turn < len(pool) else rng.integers(len(pool) * 3 // 2)
        values = pool[index] if index < len(pool) else rng.integers(0, 5, like.size)
        return np.array(values).astype(like.dtype).reshape(like.shape)

    return ({name: pick(name, turn) for name in arguments} for turn in itertools.count())


def _likely(count: int, outputs: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    declared = [*(shape[-count:] for shape in outputs), *zip(*outputs, strict=False)]
    steps = [tuple(range(start, start + count)) for start in (0, 1)]
    flat = [(number,) * count for number in (1, 0, 2, -1)]
    spatial = (1, 1, *[2] * count)[:count]
    return [each for each in dict.fromkeys([*declared, *flat, *steps, spatial]) if len(each) == count]
