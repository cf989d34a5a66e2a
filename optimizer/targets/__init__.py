"""Targets: the passes, memory and limits of a device, read from TOML profiles."""

from optimizer.targets.profile import load_target
from optimizer.targets.target import Memory, Target

__all__ = ["Memory", "Target", "load_target"]
