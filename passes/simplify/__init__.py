"""The passes of the default pipeline."""

from optimizer.rewrite import Pass

from .chains import MERGE_CHAINS, MERGE_SLICES, SINK_TRANSPOSES
from .fold_constants import FOLD_CONSTANTS
from .fold_control_flow import FOLD_CONTROL_FLOW
from .fusion import FUSE_WEIGHTS
from .inline_functions import INLINE_FUNCTIONS
from .merge_duplicates import MERGE_DUPLICATES
from .no_ops import REMOVE_NO_OPS
from .recognize import RECOGNIZE_ATTENTION, RECOGNIZE_OPS
from .remove_dead import REMOVE_DEAD
from .shapes import FOLD_SHAPES

PASSES: list[Pass] = [
    INLINE_FUNCTIONS,
    REMOVE_DEAD,
    FOLD_CONSTANTS,
    FOLD_CONTROL_FLOW,
    FOLD_SHAPES,
    MERGE_DUPLICATES,
    REMOVE_NO_OPS,
    RECOGNIZE_OPS,
    RECOGNIZE_ATTENTION,
    MERGE_CHAINS,
    SINK_TRANSPOSES,
    MERGE_SLICES,
    FUSE_WEIGHTS,
]
