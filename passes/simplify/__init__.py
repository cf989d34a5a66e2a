"""The passes of the default pipeline."""

from optimizer.rewrite import Pass
from passes.simplify.no_ops import REMOVE_NO_OPS

PASSES: list[Pass] = [
    REMOVE_NO_OPS,
]
