"""Passes that compute large tensors piece by piece."""

from optimizer.rewrite import Pass

from .fit_memory import FIT_MEMORY
from .fixed_count import TILE_CHANNELS, TILE_ROWS

PASSES: list[Pass] = [TILE_ROWS, TILE_CHANNELS, FIT_MEMORY]
