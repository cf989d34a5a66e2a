"""The passes of the default pipeline."""

from optimizer.rewrite import Pass
from passes.simplify.chains import MERGE_CHAINS, MERGE_SLICES, SINK_TRANSPOSES
from passes.simplify.fold_constants import FOLD_CONSTANTS
from passes.simplify.fold_control_flow import FOLD_CONTROL_FLOW
from passes.simplify.fusion import FUSE_WEIGHTS
from passes.simplify.inline_functions import INLINE_FUNCTIONS
from passes.simplify.merge_duplicates import MERGE_DUPLICATES
from passes.simplify.no_ops import REMOVE_NO_OPS
from passes.simplify.recognize import RECOGNIZE_ATTENTION, RECOGNIZE_OPS
from passes.simplify.remove_dead import REMOVE_DEAD
from passes.simplify.shapes import FOLD_SHAPES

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
