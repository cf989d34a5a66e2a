"""Passes that mirror OpenVINO's clDNN plugin for Intel GPUs."""

from .deconv import DECONV_TO_CONV, DECONV_TO_SUBPIXEL

PASSES = [DECONV_TO_CONV, DECONV_TO_SUBPIXEL]
