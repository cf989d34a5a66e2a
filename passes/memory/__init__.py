"""Passes that decide the order of nodes and which tensors share memory."""

from optimizer.rewrite import Pass

from .buffer_fusing import BUFFER_FUSING
from .schedule import SCHEDULE
from .special_stages import SPECIAL_STAGES

PASSES: list[Pass] = [SCHEDULE, SPECIAL_STAGES, BUFFER_FUSING]
