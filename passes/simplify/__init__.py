"""The passes of the default pipeline."""

from optimizer.rewrite import Pass
from passes.simplify.fold_constants import FOLD_CONSTANTS
from passes.simplify.merge_duplicates import MERGE_DUPLICATES
from passes.simplify.no_ops import REMOVE_NO_OPS
from passes.simplify.remove_dead import REMOVE_DEAD

PASSES: list[Pass] = [
    REMOVE_DEAD,
    FOLD_CONSTANTS,
    MERGE_DUPLICATES,
    REMOVE_NO_OPS,
]
