"""The bytes that are live at each step, for trying out a decision before it is made."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

Block: TypeAlias = tuple[int, int, int]
"""First step, last step and bytes."""

_FEW_BLOCKS = 64
"""Up to so many are added one by one. More are summed first, so that a wide Concat takes linear time."""


class Load:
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
            changed = window + Load(len(window) - 1, shifted).bytes
        else:
            changed = window.copy()
            for first, last, size in blocks:
                changed[first - start : last - start + 1] += size
        if changed.max() > max(limit, window.max()):
            return False
        window[:] = changed
        return True
