"""The passes of the default pipeline."""

from optimizer.rewrite import Pass

PASSES: list[Pass] = []
