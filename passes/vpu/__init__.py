"""Passes that mirror OpenVINO's VPU plugin for the Myriad X."""

from .dilated_conv import DILATED_CONV_TO_DENSE
from .fc_to_conv import FC_TO_CONV
from .split_conv_pool import SPLIT_CONV_POOL
from .split_grouped_conv import SPLIT_GROUPED_CONV
from .swap_concat_pool import SWAP_CONCAT_POOL

PASSES = [DILATED_CONV_TO_DENSE, SPLIT_GROUPED_CONV, FC_TO_CONV, SWAP_CONCAT_POOL, SPLIT_CONV_POOL]
