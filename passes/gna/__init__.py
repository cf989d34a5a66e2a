"""Passes that mirror OpenVINO's GNA plugin."""

from passes.gna.aligning_filter import INSERT_ALIGNING_FILTER
from passes.gna.copies import INSERT_COPY
from passes.gna.fuse_prelu import FUSE_PRELU
from passes.gna.reorder_maxpool import REORDER_MAXPOOL
from passes.gna.reverse_permutations import REVERSE_PERMUTATIONS
from passes.gna.scale_shift import TILE_SCALE_SHIFT
from passes.gna.widths import INSERT_DIAGONAL, INSERT_IDENTITY

PASSES = [
    FUSE_PRELU,
    REORDER_MAXPOOL,
    INSERT_ALIGNING_FILTER,
    REVERSE_PERMUTATIONS,
    INSERT_IDENTITY,
    INSERT_COPY,
    INSERT_DIAGONAL,
    TILE_SCALE_SHIFT,
]
