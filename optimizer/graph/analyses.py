"""Questions about a whole model whose answers are kept in `Model.analyses`."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from optimizer.graph.ir import Model

T = TypeVar("T")


def once_per_sweep(analysis: Callable[[Model], T]) -> Callable[[Model], T]:
    @wraps(analysis)
    def remembered(model: Model) -> T:
        if analysis not in model.analyses:
            model.analyses[analysis] = analysis(model)
        found: T = model.analyses[analysis]
        return found

    return remembered
