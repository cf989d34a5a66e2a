"""Passes that decide the order of nodes and which tensors share memory."""

from optimizer.rewrite import Pass
from passes.memory.buffer_fusing import BUFFER_FUSING
from passes.memory.schedule import SCHEDULE
from passes.memory.special_stages import SPECIAL_STAGES

PASSES: list[Pass] = [SCHEDULE, SPECIAL_STAGES, BUFFER_FUSING]
