"""Passes that mirror OpenVINO's VPU plugin for the Myriad X."""

from passes.vpu.dilated_conv import DILATED_CONV_TO_DENSE
from passes.vpu.fc_to_conv import FC_TO_CONV
from passes.vpu.split_conv_pool import SPLIT_CONV_POOL
from passes.vpu.split_grouped_conv import SPLIT_GROUPED_CONV
from passes.vpu.swap_concat_pool import SWAP_CONCAT_POOL

PASSES = [DILATED_CONV_TO_DENSE, SPLIT_GROUPED_CONV, FC_TO_CONV, SWAP_CONCAT_POOL, SPLIT_CONV_POOL]
