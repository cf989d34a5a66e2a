"""Passes that compute large tensors piece by piece."""

from optimizer.rewrite import Pass

PASSES: list[Pass] = []
