"""Passes that compute large tensors piece by piece."""

from optimizer.rewrite import Pass
from passes.tiling.fit_memory import FIT_MEMORY
from passes.tiling.fixed_count import TILE_CHANNELS, TILE_ROWS

PASSES: list[Pass] = [TILE_ROWS, TILE_CHANNELS, FIT_MEMORY]
