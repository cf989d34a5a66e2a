"""Targets: the passes, memory and limits of a device, read from TOML profiles."""

from optimizer.targets.profile import BUILT_IN, read_target
from optimizer.targets.target import Limits, Memory, Target

__all__ = ["BUILT_IN", "Limits", "Memory", "Target", "read_target"]
