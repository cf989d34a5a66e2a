"""Passes that decide the order of nodes and which tensors share memory."""

from optimizer.rewrite import Pass

PASSES: list[Pass] = []
