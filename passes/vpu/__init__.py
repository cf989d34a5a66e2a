"""Passes that mirror OpenVINO's VPU plugin for the Myriad X."""

from passes.vpu.split_conv_pool import SPLIT_CONV_POOL

PASSES = [SPLIT_CONV_POOL]
