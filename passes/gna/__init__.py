"""Passes that mirror OpenVINO's GNA plugin."""

from .aligning_filter import INSERT_ALIGNING_FILTER
from .copies import INSERT_COPY
from .fuse_prelu import FUSE_PRELU
from .reorder_maxpool import REORDER_MAXPOOL
from .reverse_permutations import REVERSE_PERMUTATIONS
from .scale_shift import TILE_SCALE_SHIFT
from .widths import INSERT_DIAGONAL, INSERT_IDENTITY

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
