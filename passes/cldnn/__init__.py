"""Passes that mirror OpenVINO's clDNN plugin for Intel GPUs."""

from optimizer.rewrite import Pass

PASSES: list[Pass] = []
