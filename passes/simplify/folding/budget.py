"""What folding may spend on one model: bytes of file, and work."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from optimizer.rewrite import Context

from .groups import Group

# Most of the 4 KB or 1% by which a result may exceed its input. The rest is left to other passes.
_FREE_BYTES = 3400
_FREE_SHARE = 0.0075
_PORTIONS = 3


@dataclass
class Budget:
    allowance: int
    """The bytes by which all folds together may grow the file."""
    growth: int = 0
    work: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    """Why a node cannot be computed, by its first output's name, so that it is tried only once."""

    @property
    def portion(self) -> int:
        """The most that is spent at once. Earlier folds then seldom block one that a second run would make."""
        return self.allowance // _PORTIONS

    def affordable(self, growing: Sequence[Group]) -> list[Group]:
        """The groups to spend a portion on, smallest first.

        A second run gets a new allowance and must find nothing. So groups of about one size go together, and the
        choice stops only before a size that no portion would cover.
        """
        ordered = sorted(growing, key=lambda group: group.growth)
        total = count = stable = 0
        for _, alike in groupby(ordered, lambda group: group.growth.bit_length() // 2):
            growths = [group.growth for group in alike]
            if sum(growths) > self.portion:
                stable = count
            total += sum(growths)
            count += len(growths)
            if total > min(self.portion, self.allowance - self.growth):
                return ordered[:stable]
        return ordered


def budget_of(context: Context[Any]) -> Budget:
    if Budget not in context.shared:
        constants = (value.const for graph in context.model.graph.graphs() for value in graph.values())
        weights = sum(tensor.stored_bytes for tensor in constants if tensor is not None)
        context.shared[Budget] = Budget(max(_FREE_BYTES, int(weights * _FREE_SHARE)))
    budget: Budget = context.shared[Budget]
    return budget
