"""How many bytes are live at each step. A buffer lives from the step that writes it to the last that needs it."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

Block: TypeAlias = tuple[int, int, int]
"""First step, last step and bytes."""

_FEW_BLOCKS = 64
"""Up to so many are added one by one. More are summed first, so that a wide Concat takes linear time."""


T = TypeVar("T")


def last_uses(needs: Iterable[Iterable[T]]) -> dict[T, int]:
    """For each item, the last step that needs it."""
    return {item: step for step, items in enumerate(needs) for item in items}


def advance(live: int, made: int, wasted: int, freed: int, reused: int) -> tuple[int, int]:
    """The bytes that are live while a step runs, and after it.

    Nothing reads the `wasted` part of what it makes. It can write over the `reused` part of what it frees.
    """
    return live + made - min(made, reused), live + made - wasted - freed


class LiveBytes:
    """The sum of some blocks at each step, for trying out a decision before it is made."""

    def __init__(self, steps: int, blocks: Iterable[Block] = ()) -> None:
        changes = [0] * (steps + 2)
        for first, last, size in blocks:
            changes[first] += size
            changes[last + 1] -= size
        self.bytes = np.array(changes[:-1], dtype=np.int64).cumsum()

    def peak(self) -> int:
        return int(self.bytes.max())

    def change_within(self, blocks: Sequence[Block], limit: int) -> bool:
        """Add the blocks, unless the highest load among the steps that they span would rise, and exceed `limit`."""
        blocks = [block for block in blocks if block[0] <= block[1] and block[2]]
        if not blocks:
            return True
        start = min(first for first, _, _ in blocks)
        window = self.bytes[start : max(last for _, last, _ in blocks) + 1]
        if len(blocks) > _FEW_BLOCKS:
            shifted = ((first - start, last - start, size) for first, last, size in blocks)
            changed = window + LiveBytes(len(window) - 1, shifted).bytes
        else:
            changed = window.copy()
            for first, last, size in blocks:
                changed[first - start : last - start + 1] += size
        if changed.max() > max(limit, window.max()):
            return False
        window[:] = changed
        return True
