"""Exact rewrites that add nodes, and pay only in some runtimes. Each runtime's target lists those that pay there."""

from .heads import SPLIT_HEADS
from .narrow_conv import SPLIT_NARROW_CONV
from .one_hot import ONE_HOT_TO_GATHER
from .scale import SCALE_TO_CONV
from .short_conv import SHORT_CONV_TO_MATMUL
from .tied_weights import TIED_WEIGHTS_TO_GEMM

PASSES = [ONE_HOT_TO_GATHER, SCALE_TO_CONV, SPLIT_NARROW_CONV, SHORT_CONV_TO_MATMUL, SPLIT_HEADS, TIED_WEIGHTS_TO_GEMM]
