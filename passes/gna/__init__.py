"""Passes that mirror OpenVINO's GNA plugin."""

from optimizer.rewrite import Pass

PASSES: list[Pass] = []
